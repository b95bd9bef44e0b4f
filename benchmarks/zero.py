"""ZeRO-2 and ZeRO-3 beside DeepSpeed's own tools: saving on two ranks, resuming on one, and getting the weights out."""

import argparse
import functools
import gc
import itertools
import logging
import multiprocessing
import os
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorkeep
import tensorkeep.sources.foreign  # Imports are not timed.
from benchmarks.cpu_ranks import STATE_BYTES, WIDTH, loss_of, model_and_optimizer, on_ranks, remove_together, slowest
from benchmarks.harness import interleaved, remove, scratch, seconds
from benchmarks.memory import peak_memory, reset_peak_memory
from benchmarks.report import Report, Samples

STAGES = (2, 3)
_TAG = "latest_step"
_EXPORT_SOURCES = {"tensorkeep": "run", "tensorkeep, from DeepSpeed's folder": "stock"}


@functools.cache
def _deepspeed() -> Any:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    import deepspeed.checkpoint.ds_to_universal
    import deepspeed.utils.zero_to_fp32

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
    return deepspeed


def _engine(stage: int, **config: object) -> Any:
    model, optimizer = model_and_optimizer()
    zero_config = {"stage": stage, "reduce_bucket_size": 5_000_000, "allgather_bucket_size": 5_000_000}
    config |= {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero_config}
    return _deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]


def _waits(stage: int, folder: Path) -> Samples:
    """Leaves a checkpoint of each kind in the folder."""
    engine, steps = _engine(stage), itertools.count(1)

    def ours() -> float:
        engine.backward(loss_of(engine))
        engine.step()
        taken = slowest(lambda: run.save(next(steps)))
        run.wait()
        return taken

    def stock() -> float:
        remove_together(folder / "stock")
        return slowest(lambda: engine.save_checkpoint(str(folder / "stock"), _TAG))

    with tensorkeep.Run(folder / "run", keep_last=1) as run:
        run.track(engine=engine)
        samples = interleaved({"tensorkeep": ours, "stock": stock})
    engine.destroy()
    return samples


def _resumes(stage: int, folder: Path) -> Samples:
    """DeepSpeed's way is timed only once, since it takes long."""
    engine = _engine(stage, checkpoint={"load_universal": True})
    multiprocessing.set_start_method("fork", force=True)  # Or the conversion's workers would each import DeepSpeed.

    def resume() -> None:
        with warnings.catch_warnings(), tensorkeep.Run(folder / "run") as run:
            warnings.simplefilter("ignore", tensorkeep.StateWarning)  # of the other number of ranks
            run.track(engine=engine)
            assert run.resume()

    def convert_and_load() -> None:
        paths = {"input_folder": str(folder / "stock" / _TAG), "output_folder": str(folder / "universal" / _TAG)}
        workers = {"num_extract_workers": 2, "num_merge_workers": 2}
        flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
        _deepspeed().checkpoint.ds_to_universal.main(argparse.Namespace(**paths, **workers, **flags))
        loaded_from, _ = engine.load_checkpoint(str(folder / "universal"), _TAG)
        assert loaded_from

    samples = interleaved({"tensorkeep": lambda: seconds(resume)}) | {"stock": [seconds(convert_and_load)]}
    remove(folder / "universal")
    engine.destroy()
    return samples


def _exports(folder: Path) -> tuple[Samples, Samples]:
    """The times, and the memory above what the process had before."""
    out, extra, export = folder / "out", defaultdict(list), tensorkeep.export

    def measure(name: str, action: Callable[[], object]) -> float:
        out.mkdir()
        gc.collect()
        before = reset_peak_memory()
        taken = seconds(action)
        extra[name].append(peak_memory() - before)
        remove(out)
        return taken

    actions = {
        name: functools.partial(export, folder / source, out / "model.safetensors")
        for name, source in _EXPORT_SOURCES.items()
    }
    convert = _deepspeed().utils.zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict
    actions["stock"] = functools.partial(convert, str(folder / "stock"), str(out), safe_serialization=True)
    times = interleaved({name: functools.partial(measure, name, action) for name, action in actions.items()})
    # The round that warms up counts here, since later ones may reuse memory that the allocator has kept.
    return times, {name: [max(peaks)] for name, peaks in extra.items()}


def _on_two_ranks(root: Path) -> dict[int, Samples]:
    return {stage: _waits(stage, root / str(stage)) for stage in STAGES}


def _on_one_rank(root: Path) -> tuple[dict[int, tuple[Samples, Samples]], dict[int, Samples]]:
    """Exports come first, while no engine has left memory for them to reuse."""
    exports = {stage: _exports(root / str(stage)) for stage in STAGES}
    return exports, {stage: _resumes(stage, root / str(stage)) for stage in STAGES}


def zero(report: Report) -> None:
    with scratch() as root:
        waits = on_ranks(2, _on_two_ranks, root)
        exports, resumes = on_ranks(1, _on_one_rank, root)
    allowed = (256 << 20) + 2 * 4 * WIDTH**2
    for stage in STAGES:
        layout = f"ZeRO-{stage}, {STATE_BYTES / 1e9:.2g} GB on two ranks"
        times = report.table(f"{layout}: the loop waits for a save", waits[stage])
        report.at_most(f"ZeRO-{stage}, wait / save_checkpoint", times["tensorkeep"] / times["stock"], 0.25)
        times = report.table(f"{layout}: resumed on one rank", resumes[stage])
        report.at_most(f"ZeRO-{stage}, resume / conversion and load", times["tensorkeep"] / times["stock"], 0.25)
        times = report.table(f"{layout}: export", exports[stage][0])
        extra = report.table(f"{layout}: extra memory of an export", exports[stage][1], "MB")
        for name, source in _EXPORT_SOURCES.items():
            export = f"ZeRO-{stage}, export of " + ("our run" if source == "run" else "DeepSpeed's folder")
            report.at_most(f"{export} / zero_to_fp32.py", times[name] / times["stock"], 1)
            report.at_most(f"{export}, extra memory, MB", extra[name] / 1e6, round(allowed / 1e6))
