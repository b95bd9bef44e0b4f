"""Exact resumes of the ways in which people train on a GPU. With DEVICE=cpu, those that need none run there."""

import os

import pytest
import torch
from support import assert_same, steps_of
from torch import nn

import tensorkeep

DEVICE = os.environ.get("DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="there is no GPU")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Dropout(0.1), nn.Linear(2048, 512)).to(DEVICE)


def loss_of(model):
    return model(torch.randn(64, 512, device=DEVICE)).square().mean()


def ordinary(model, optimizer):
    def step():
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()

    return {"model": model, "optimizer": optimizer}, step


def mixed_precision():
    model, scaler = network(), torch.amp.GradScaler(DEVICE, growth_interval=2)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return {"model": model, "optimizer": optimizer, "scaler": scaler}, step


def fused_adam():
    model = network()
    return ordinary(model, torch.optim.AdamW(model.parameters(), fused=True))


def compiled():
    model = torch.compile(network())
    return ordinary(model, torch.optim.AdamW(model.parameters()))


def cuda_graph():
    """The graph is captured before the resume, so it holds the addresses that the resume must fill."""
    if DEVICE != "cuda":
        pytest.skip("graphs need CUDA")
    model, graph, side = network(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    parts, step = ordinary(model, torch.optim.Adam(model.parameters(), capturable=True))
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return parts, graph.replay


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    if not torch.distributed.is_initialized():
        backend = "nccl" if DEVICE == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = fully_shard(network())
    return ordinary(model, torch.optim.AdamW(model.parameters()))


@pytest.fixture(autouse=True)
def no_process_group_is_left():
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def train(folder, build, total, **options):
    parts, step = build()
    with tensorkeep.Run(folder, save_every=1, **options) as run:
        run.track(**parts)
        for _ in run.steps(total):
            step()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("build", [mixed_precision, fused_adam, compiled, cuda_graph, fsdp2])
def test_every_checkpoint_equals_that_of_an_unbroken_run(tmp_path, build, overlap):
    train(tmp_path / "unbroken", build, 8)
    for total in (4, 8):
        train(tmp_path / "resumed", build, total, overlap=overlap)
    assert steps_of(tmp_path / "resumed") == list(range(1, 9))
    for step in range(1, 9):
        assert_same(tensorkeep.load(f"{tmp_path}/resumed@{step}"), tensorkeep.load(f"{tmp_path}/unbroken@{step}"))
