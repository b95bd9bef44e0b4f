"""For `torchrun`: training_on_nodes.py RUN STEPS [ACCIDENT RANK]. The accident comes after the job's first save."""

import ctypes
import os
import signal
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensorkeep
from tensorkeep.storage.local import LocalFolder

_PR_SET_PDEATHSIG = 1
MOMENTS = {
    "writing": ("write", ".safetensors"),
    "replicating": ("put", ".safetensors"),
    "committing": ("publish", ".json"),
    "pruning": ("delete", ".safetensors"),
    "cut": ("put", ".safetensors"),
}


def say(text):
    os.write(1, f"{text}\n".encode())


def strike(accident):
    say(f"struck: {accident}")
    if accident != "cut":
        os.kill(os.getpid(), signal.SIGKILL)
    elif os.environ["GLOO_SOCKET_IFNAME"] == "lo":  # To the others, that is the same silence.
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        subprocess.run(["ip", "link", "set", "dev", os.environ["GLOO_SOCKET_IFNAME"], "down"], check=True)


def prepare(accident, reports):
    operation, ending = MOMENTS[accident]
    real = getattr(LocalFolder, operation)

    def call(folder, name, *arguments, **options):
        if reports and name.endswith(ending):
            strike(accident)
        return real(folder, name, *arguments, **options)

    setattr(LocalFolder, operation, call)


def train(folder, total, accident=None, victim=None):
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # No worker outlives its `torchrun`.
    dist.init_process_group("gloo")
    rank, reports = dist.get_rank(), []
    if str(rank) == victim:
        prepare(accident, reports)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 200), nn.Dropout(0.2), nn.Linear(200, 200), nn.GELU(), nn.Linear(200, 3))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(rank)

    def report(save):
        reports.append(save)
        say(f"step {save.step} is {save.outcome}")

    options = {"copies": 2, "save_every": 1, "keep_last": 1, "timeout": "15s" if accident == "cut" else "200s"}
    dist.barrier()
    with tensorkeep.Run(folder, on_save=report, **options) as run:
        run.track(model=model, optimizer=optimizer)
        say(f"resumed at {run.resume()}")
        for _ in run.steps(int(total)):
            if accident == "cut":  # The training's own collectives would wait for half an hour.
                run.wait()
            inputs = torch.randn(8, 16)
            (model(inputs) - inputs[:, :3]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    train(*sys.argv[1:])
