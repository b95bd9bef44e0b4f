"""Kill the language-model example in the middle of a save, start it again, and compare it with an unbroken run.

Arguments go to the example: python examples/demo.py --model distilbert/distilgpt2 --lora --steps 6 --save-every 2
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import tensorkeep

EXAMPLE = Path(__file__).with_name("language_model.py")


def training(run):
    return [sys.executable, str(EXAMPLE), str(run), *sys.argv[1:]]


def unfinished_save(run):
    """The number of a save, after the first, that has data files and no record yet."""
    names = os.listdir(run / "data") if (run / "data").exists() else []
    number = max((int(name[:8]) for name in names), default=0)
    return number if number > 1 and not (run / f"checkpoints/{number:08d}.json").exists() else None


def kill_during_a_save(run):
    while True:
        process, before = subprocess.Popen(training(run)), unfinished_save(run)
        while unfinished_save(run) in (None, before):
            if process.poll() is not None:
                sys.exit("The training ended before a second save could be interrupted.")
            time.sleep(0.0005)
        process.kill()
        process.wait()
        if number := unfinished_save(run):  # otherwise the save won the race
            return number


def heading(text):
    print(f"\n== {text}", flush=True)


def main():
    Path("runs").mkdir(exist_ok=True)
    folder = Path(os.path.relpath(tempfile.mkdtemp(prefix="demo-", dir="runs")))
    killed, unbroken = folder / "killed", folder / "unbroken"
    heading("Training, until SIGKILL in the middle of a save")
    number = kill_during_a_save(killed)
    print(f"killed while writing #{number}; step {tensorkeep.Checkpoint(killed).step} is safe")
    heading("The same command again")
    subprocess.run(training(killed), check=True)
    for command in ("ls", "verify"):
        heading(f"tensorkeep {command} {killed}")
        subprocess.run([sys.executable, "-m", "tensorkeep", command, str(killed)], check=True)
    heading("An unbroken run, to compare")
    subprocess.run(training(unbroken), check=True)
    ours, theirs = (tensorkeep.load(run, only="model")["model"] for run in (killed, unbroken))
    if differing := [name for name in theirs if not torch.equal(ours[name], theirs[name])]:
        sys.exit(f"These weights differ: {differing}")
    print(f"\nAll {len(theirs)} tensors of the killed run equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
