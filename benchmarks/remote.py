"""Compression, and transfers to a MinIO server on loopback."""

import functools
import itertools
from collections.abc import Callable

import obstore.store
import torch
import zstandard

import tensorkeep
from benchmarks import workloads
from benchmarks.harness import interleaved, scratch, seconds, size_of
from benchmarks.object_store import minio_server, through_proxy
from benchmarks.report import Report
from tensorkeep.format import planes
from tensorkeep.format.index import BLOCK_SIZE
from tensorkeep.tensors.memory import memory_of
from tests.support.servers import minio_program


def _seconds_to_compress(compress: Callable[[memoryview], object], blocks: list[memoryview]) -> float:
    return seconds(lambda: all(map(compress, blocks)))


def compression(report: Report) -> None:
    model, plain = workloads.language_model(), zstandard.ZstdCompressor(level=1)
    for dtype, limit in ((torch.float32, 0.85), (torch.bfloat16, 0.68)):
        data = memory_of(torch.cat([parameter.detach().flatten() for parameter in model.to(dtype).parameters()]))
        blocks = [data[at : at + BLOCK_SIZE] for at in range(0, len(data), BLOCK_SIZE)]
        with scratch() as folder:
            tensorkeep.Run(folder, compress=True).save(1, state={"model": model}, block=True)
            sizes = {
                "compress=True": [size_of(folder)],
                "zstd level 1": [sum(len(plain.compress(b)) for b in blocks)],
                "raw": [len(data)],
            }
        report.table(f"distilgpt2 in {dtype}: size", sizes, "MB")
        report.at_most(f"compressed size, {dtype}", sizes["compress=True"][0] / len(data), limit)
        coders = {
            "compress=True": lambda block, width=dtype.itemsize: planes.compress(block, width),
            "zstd level 1": plain.compress,
        }
        timers = {name: functools.partial(_seconds_to_compress, code, blocks) for name, code in coders.items()}
        times = report.table(f"distilgpt2 in {dtype}: compressing on one core", interleaved(timers))
        report.at_least(
            f"speed of compression / zstd level 1's, {dtype}", times["zstd level 1"] / times["compress=True"], 1.5
        )


def transfer(report: Report) -> None:
    if minio_program() is None:
        print("MinIO is not installed, so transfers are not measured.")
        return
    workload, numbers = workloads.fine_tune(lora=True), itertools.count()
    data = memory_of(torch.cat([tensor.flatten() for tensor in workload.flat().values()]))
    with scratch() as folder, minio_server(folder) as server:
        store = obstore.store.S3Store("bucket", client_options={"allow_http": True})
        uploads = {
            "tensorkeep": lambda: tensorkeep.Run(f"s3://bucket/{next(numbers)}").save(
                1, state=workload.parts, block=True
            ),
            "obstore": lambda: store.put("bare", data),
        }
        downloads = {
            "tensorkeep": lambda: tensorkeep.load("s3://bucket/0"),
            "obstore": lambda: store.get("bare").bytes(),
        }
        for title, actions in (("upload", uploads), ("download", downloads)):
            timers = {name: functools.partial(seconds, action) for name, action in actions.items()}
            times = report.table(f"329 MB: {title}", interleaved(timers))
            report.at_least(f"{title} speed / bare obstore's", times["obstore"] / times["tensorkeep"], 0.8)
        with through_proxy(server) as proxy:
            run = tensorkeep.Run("s3://bucket/0")
            run.track(**workload.parts)
            run.resume()
            workload.change()
            run.save(2, block=True)
        beyond = proxy.uploaded - sum(tensor.nbytes for tensor in workload.changing())
        report.at_most("LoRA, uploaded beyond what changed, % of the state", 100 * beyond / workload.nbytes, 1)
