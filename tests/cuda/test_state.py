"""Generators, new tensors and the default device on real GPUs."""

import pytest
import torch
from support import assert_same, flip_tensor, resumed, run_python
from torch import nn
from torch.utils.data import DataLoader

import tensorkeep
from tensorkeep.errors import FallbackWarning, StateWarning

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")

DRAWING = """
    import sys, tensorkeep, torch
    folder, total, index = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    torch.manual_seed(0)
    state = {"drawn": [], "weight": torch.zeros(1, device=index)}
    with tensorkeep.Run(folder) as run:
        run.track(state=state)
        for _ in run.steps(total):
            state["drawn"].append(torch.rand((), device=index).item())
    opened = [other for other in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(other)]
    assert opened == [index], opened
"""


@pytest.mark.parametrize("first", [0, pytest.param(1, marks=needs_two)])
def test_random_numbers_go_on_in_a_new_process_and_no_other_gpu_is_opened(tmp_path, first):
    run_python(DRAWING, tmp_path / "unbroken", 4, first)
    run_python(DRAWING, tmp_path / "broken", 2, first)
    run_python(DRAWING, tmp_path / "broken", 4, 0)
    assert_same(tensorkeep.load(tmp_path / "broken"), tensorkeep.load(tmp_path / "unbroken"))


class Agent:
    def __init__(self, device):
        self.baseline, self.placeholder, self.order, self.generator = None, torch.empty(0), None, None
        self.net = nn.Linear(2, 2, device=device)


@pytest.mark.parametrize("device", ["cuda:0", pytest.param("cuda:1", marks=needs_two)])
def test_new_tensors_and_generators_go_to_their_modules_device(folder, device):
    saved, fresh = Agent("cuda:0"), Agent(device)
    saved.baseline, saved.placeholder = torch.rand(3, device="cuda:0"), torch.rand(4, device="cuda:0")
    saved.order, saved.generator = torch.randperm(4), torch.Generator("cuda:0").manual_seed(5)
    resumed(folder, {"agent": tensorkeep.Attributes(saved)}, {"agent": tensorkeep.Attributes(fresh)})
    made = fresh.baseline, fresh.placeholder, fresh.generator, fresh.order
    assert [str(value.device) for value in made] == [device, device, device, "cpu"]
    assert_same(fresh.generator.get_state(), saved.generator.get_state())


def test_an_optimizers_history_follows_its_parameters_from_the_host(folder):
    saved, fresh = (torch.optim.SGD([nn.Parameter(torch.rand(2, device=device))]) for device in ("cpu", "cuda"))
    saved.state[saved.param_groups[0]["params"][0]]["history"] = [torch.rand(3)]
    resumed(folder, {"optimizer": saved}, {"optimizer": fresh})
    assert [state["history"][0].is_cuda for state in fresh.state.values()] == [True]


def test_falling_back_takes_room_for_one_optimizer_state(folder):
    def parts():
        model = nn.Linear(4096, 4096, bias=False, device="cuda")
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, fresh = parts(), parts()
    with tensorkeep.Run(folder) as run:
        run.track(**saved)
        for step in (1, 2):
            saved["model"].weight.grad = torch.rand(4096, 4096, device="cuda")
            saved["optimizer"].step()
            run.save(step)
    flip_tensor(folder, 2, "model/weight")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with tensorkeep.Run(folder) as run, pytest.warns(FallbackWarning):
        run.track(**fresh)
        assert run.resume() == 1
    assert torch.cuda.max_memory_allocated() - before < 3 * saved["model"].weight.nbytes


def test_a_shuffled_loader_resumes_when_the_default_device_is_a_gpu(folder):
    def loader():
        generator = torch.Generator("cuda").manual_seed(0)
        return tensorkeep.ResumableLoader(DataLoader(torch.arange(12), 2, shuffle=True, generator=generator))

    with torch.device("cuda"):
        saved, fresh = loader(), loader()
        next(saved)
        resumed(folder, {"data": saved}, {"data": fresh})
        assert_same(list(fresh), list(loader())[1:])


def test_saving_leaves_cudnns_dropout_alone_and_says_that_a_resume_does_not(folder):
    def outputs(run=None):
        torch.manual_seed(0)
        model, results = nn.LSTM(4, 4, 2, dropout=0.5, device="cuda"), []
        if run:
            run.track(model=model)
        for step in (1, 2, 3):
            results.append(model(torch.ones(5, 2, 4, device="cuda"))[0].detach())
            if run:
                run.save(step)
        return results

    with tensorkeep.Run(folder) as run, pytest.warns(StateWarning, match="cuDNN"):
        assert_same(outputs(run), outputs())
