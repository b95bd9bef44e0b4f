"""Deltas of distilgpt2's bf16 weights while it trains on this project's manual, and a follower through MinIO."""

import copy
import functools
import queue
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import obstore.store
import safetensors.torch
import torch

import tensorkeep
from benchmarks import workloads
from benchmarks.harness import REPEATS, interleaved, scratch, seconds, size_of
from benchmarks.object_store import minio_server, through_proxy
from benchmarks.report import Report
from tests.support.servers import Proxy, minio_program

_GIGABIT = 125_000_000
_LONGEST_CHAIN = 33


def _training(rate: float, steps_apart: int = 1) -> Iterator[torch.nn.Module]:
    """The same bf16 model each time, with the next weights of the fp32 one that AdamW trains."""
    import transformers

    master = workloads.language_model()
    model, optimizer = copy.deepcopy(master).bfloat16(), torch.optim.AdamW(master.parameters(), lr=rate, fused=True)
    text = "".join(page.read_text() for page in sorted(Path("docs").rglob("*.md")))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(workloads.MODEL)(text, verbose=False)["input_ids"])
    torch.manual_seed(0)
    while True:
        for start in torch.randint(len(tokens) - 64, (steps_apart,)):
            batch = tokens[None, start : start + 64]
            master(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.load_state_dict(master.state_dict())
        yield model


def _raw_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def _save(run: tensorkeep.Run, training: Iterator[torch.nn.Module], saves: int) -> torch.nn.Module:
    with run:
        for step, model in zip(range(1, saves + 1), training, strict=False):
            run.save(step, state={"model": model})
    return model


def _report_size(report: Report, title: str, folder: Path, raw: int, limit: float) -> None:
    report.table(f"{title}: size", {'delta="model"': [size_of(folder)], "raw": [raw]}, "MB")
    report.at_most(f"{title} / raw", size_of(folder) / raw, limit)


def deltas(report: Report) -> None:
    with scratch() as folder:
        model = _save(tensorkeep.Run(folder, delta="model"), _training(2e-5, steps_apart=16), 10)
        _report_size(report, "Rate 2e-5, ten saves 16 steps apart", folder, 10 * _raw_bytes(model), 0.25)
    with scratch() as folder, scratch() as other:
        model = _save(tensorkeep.Run(folder, delta="model"), _training(1e-6), 100)
        _report_size(report, "Rate 1e-6, 100 consecutive saves", folder, 100 * _raw_bytes(model), 0.05)

        tensorkeep.Run(other / "compressed", compress=True).save(1, state={"model": model}, block=True)
        sources = {'delta="model"': f"{folder}@{_LONGEST_CHAIN}", "compress=True": other / "compressed"}

        def restore(source: str) -> float:
            for parameter in model.parameters():
                parameter.detach().zero_()
            return seconds(lambda: tensorkeep.load_into(model, source))

        samples = interleaved({name: functools.partial(restore, source) for name, source in sources.items()})
        times = report.table("A full restore at the end of the longest chain", samples)
        report.at_most("restore of the longest chain / compressed", times['delta="model"'] / times["compress=True"], 5)

        runs = {'delta="model"': tensorkeep.Run(other / "a", delta="model"), "no option": tensorkeep.Run(other / "b")}
        steps = iter(range(1, 100))

        def stall(run: tensorkeep.Run) -> float:
            step = next(steps)
            tensorkeep.load_into(model, f"{folder}@{step}")
            taken = seconds(lambda: run.save(step, state={"model": model}))
            run.wait()
            return taken

        samples = interleaved({name: functools.partial(stall, run) for name, run in runs.items()}, 2 * REPEATS - 1)
        times = report.table("The training loop waits", samples)
        report.at_most("stall with deltas / without", times['delta="model"'] / times["no option"], 1.1)


def follower(report: Report) -> None:
    if minio_program() is None:
        print("MinIO is not installed, so no follower is measured.")
        return
    with scratch() as folder, minio_server(folder) as server, through_proxy(server) as proxy:
        proxy.bytes_per_second = _GIGABIT
        _measure_follower(report, proxy)


def _measure_follower(report: Report, proxy: Proxy) -> None:
    training, url, last_step = _training(1e-6), "s3://bucket/policy", REPEATS + 2
    model = next(training)
    sampler, other_sampler = copy.deepcopy(model), copy.deepcopy(model)
    updates, downloads = queue.Queue(), []
    run, steps = tensorkeep.Run(url, delta="model", keep_last=3), iter(range(1, last_step + 1))
    store = obstore.store.S3Store("bucket", client_options={"allow_http": True})

    def follow() -> None:
        for checkpoint in tensorkeep.follow(url):
            tensorkeep.load_into(sampler, checkpoint)
            updates.put(time.perf_counter())
            if checkpoint.step == last_step:
                return

    def by_delta() -> float:
        next(training)
        before, start = proxy.downloaded, time.perf_counter()
        run.save(next(steps), state={"model": model})
        taken = updates.get() - start
        downloads.append(proxy.downloaded - before)
        run.wait()
        return taken

    def by_file() -> None:
        store.put("model.safetensors", safetensors.torch.save(dict(model.named_parameters())))
        received = safetensors.torch.load(bytes(store.get("model.safetensors").bytes()))
        other_sampler.load_state_dict(received, strict=False)

    threading.Thread(target=follow, daemon=True).start()
    by_delta()
    samples = interleaved({'delta="model"': by_delta, "a safetensors file": functools.partial(seconds, by_file)})
    times = report.table("From a save to an updated follower, at 1 Gbit/s", samples)
    report.at_most(
        "time to a follower / a safetensors file's", times['delta="model"'] / times["a safetensors file"], 0.25
    )
    sizes = report.table(
        "A follower one step behind downloads", {'delta="model"': downloads[2:], "raw": [_raw_bytes(model)]}, "MB"
    )
    report.at_most("a follower's download / raw", sizes['delta="model"'] / sizes["raw"], 0.02)
