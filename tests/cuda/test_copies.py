import pytest
import torch
from support import assert_same, network, resumed

import tensorkeep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("block", [False, True])
def test_a_save_holds_the_state_at_the_call_and_takes_no_gpu_memory(folder, block):
    state = {"flat": torch.rand(4096, 4096, device="cuda"), "turned": torch.rand(4096, 4096, device="cuda").t()}
    expected = {name: tensor.cpu() for name, tensor in state.items()}
    torch.cuda.reset_peak_memory_stats()
    with tensorkeep.Run(folder) as run:
        run.log(0, loss=state["flat"][0, 0])
        run.log(1, loss=state["flat"][0, 0])
        run.save(1, state=state, block=block)
        state["flat"].zero_()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 40 << 20
    assert_same(tensorkeep.load(folder), expected)
    assert run.latest.metrics == {"loss": expected["flat"][0, 0].item()}


def test_a_resume_puts_state_on_its_device_and_restores_its_generator(folder):
    saved, fresh = (
        {"model": (model := network(seed).cuda()), "optimizer": torch.optim.Adam(model.parameters())} for seed in (0, 1)
    )
    saved["model"](torch.randn(6, 4, device="cuda")).sum().backward()
    saved["optimizer"].step()
    run = resumed(folder, saved, fresh)
    drawn = torch.rand(3, device="cuda")
    run.resume()
    assert torch.equal(torch.rand(3, device="cuda"), drawn)
    for name in saved:
        assert_same(fresh[name].state_dict(), saved[name].state_dict())
    assert all(state["exp_avg"].is_cuda and state["step"].is_cpu for state in fresh["optimizer"].state.values())


def keep_the_gpu_busy():
    torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("options", [{}, {"max_memory": "20MB"}, {"compress": True}], ids=str)
@pytest.mark.parametrize("on_own_stream", [False, True])
def test_saves_and_restores_keep_their_place_among_queued_kernels(folder, options, on_own_stream):
    def tensors(seed):
        torch.manual_seed(seed)
        return {
            "flat": torch.rand(5_000_001),
            "channels_last": torch.rand(32, 64, 32, 32).to(memory_format=torch.channels_last),
            "conjugate": torch.rand(500, 500, dtype=torch.complex64).conj(),
            "half": torch.rand(7).bfloat16(),
        }

    versions = [{name: tensor.cuda() for name, tensor in tensors(seed).items()} for seed in range(3)]
    state = {name: tensor.clone() for name, tensor in versions[0].items()}
    state["conjugate"] = state["conjugate"].conj()
    torch.cuda.synchronize()

    def queue(seed):
        keep_the_gpu_busy()
        for name, tensor in state.items():
            tensor.copy_(versions[seed][name])

    with torch.cuda.stream(torch.cuda.Stream() if on_own_stream else None), tensorkeep.Run(folder, **options) as run:
        run.track(state=state)
        for step in (1, 2):
            queue(step)
            run.save(step, block=step == 2)
            queue(0)
        for step in (1, 2):
            queue(0)
            run.resume(at=step)
            assert_same(state, tensors(step))
