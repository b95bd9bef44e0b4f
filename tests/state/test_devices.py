"""State on accelerators, tested with stand-ins. `tests/cuda/test_state.py` has the same on real ones."""

import gc
import sys
import warnings
import weakref
from unittest import mock

import pytest
import torch
from support import assert_same, flip_tensor, network, resumed, train_step
from support.accelerators import StandInGpus, saved_as_from_gpu
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import tensorkeep
from tensorkeep.errors import FallbackWarning, StateWarning
from tensorkeep.state.restore import walk
from tensorkeep.state.restore.decoder import LiveDecoder
from tensorkeep.tensors import device_generators
from tensorkeep.tensors import memory as tensor_memory

# Handles in place of addresses


@pytest.fixture
def handles(monkeypatch):
    """Code that compares tensors sees what MPS shows: handles that lie 256 bytes apart, plus the tensor's offset."""
    address, known = torch.Tensor.data_ptr, {}

    def data_ptr(tensor):
        caller = sys._getframe(1)
        module = caller.f_globals["__name__"]
        if not (module.startswith("tensorkeep.state") or caller.f_code.co_name in ("identity", "address_of")):
            return address(tensor)
        storage = tensor.untyped_storage().data_ptr()
        return known.setdefault(storage, 4096 + 256 * len(known)) + address(tensor) - storage

    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)
    monkeypatch.setattr(tensor_memory, "_HAVE_ADDRESSES", ())


def test_separate_modules_do_not_seem_to_share_memory(folder, handles):
    saved, fresh = ({"policy": nn.Linear(64, 64), "target": nn.Linear(64, 64)} for _ in range(2))
    resumed(folder, saved, fresh)
    for name in saved:
        assert_same(fresh[name].state_dict(), saved[name].state_dict())


def test_a_view_is_not_tied_to_the_tensor_with_the_next_handle(file, handles):
    state = {"view": torch.rand(128)[64:], "other": torch.rand(64)}
    state["tied"] = state["view"].detach()
    tensorkeep.save(state, file)
    loaded = tensorkeep.load(file)
    assert_same(loaded, state)
    assert loaded["tied"] is loaded["view"]


def test_views_of_one_storage_still_conflict(folder, handles):
    memory = torch.zeros(12)
    with pytest.raises(tensorkeep.MismatchError, match="share memory"):
        resumed(folder, {"a": torch.rand(8), "b": torch.rand(8)}, {"a": memory[:8], "b": memory[4:]})


# Generators


def draws(gpus, folder, total, used, current=0, drawing=None):
    gpus.start(used, current)
    with tensorkeep.Run(folder) as run:
        run.track(state={"n": 0})
        # The second device draws more, so that the two are not in the same state.
        return [
            [gpus.draw(index) for position, index in enumerate(drawing or used) for _ in range(position + 1)]
            for _ in run.steps(total)
        ]


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"used": [1], "current": 1}, {"used": [0]}),
        ({"used": [1]}, {"used": [2]}),
        ({"used": [0, 1]}, {"used": [1, 2]}),
        ({"used": [0, 1], "drawing": [1]}, {"used": [1]}),
        ({"used": [0, 3], "current": 3, "drawing": [3]}, {"used": [2], "current": 2}),
        ({"used": [1]}, {"used": [], "drawing": [1]}),
    ],
    ids=["set_device", "to", "two devices", "a stray tensor", "a stray tensor and a move", "moved after the resume"],
)
def test_a_generators_state_follows_the_device_in_use(tmp_path, monkeypatch, kind, before, after):
    gpus = StandInGpus(monkeypatch, kind)
    broken = draws(gpus, tmp_path / "moved", 3, **before) + draws(gpus, tmp_path / "moved", 6, **after)
    assert broken == draws(gpus, tmp_path / "unbroken", 6, **before)


def test_states_that_name_no_device_in_use_go_by_index(tmp_path, monkeypatch):
    gpus = StandInGpus(monkeypatch)
    with mock.patch.object(device_generators, "read_states", lambda: {"cuda": torch.cuda.get_rng_state_all()}):
        first = draws(gpus, tmp_path / "released", 3, [1])
    rest = draws(gpus, tmp_path / "released", 6, [0], drawing=[1])
    assert first + rest == draws(gpus, tmp_path / "unbroken", 6, [1])


def test_check_resume_minds_the_generators_and_not_which_gpus_hold_memory(monkeypatch):
    gpus = StandInGpus(monkeypatch)

    def train(location):
        gpus.start(gpus.used)
        with tensorkeep.Run(location) as run:
            run.track(state={"n": 0})
            for step in run.steps(8):
                gpus.draw(0)
                if step == 5:
                    gpus.used = [0, 1]

    tensorkeep.check_resume(train)


def test_loading_batches_and_saving_set_no_generator_of_a_gpu(folder, monkeypatch):
    gpus = StandInGpus(monkeypatch)
    data = tensorkeep.ResumableLoader(DataLoader(range(4), 2, shuffle=True))
    with tensorkeep.Run(folder, save_every=1) as run:
        run.track(data=data)
        for _ in run.steps(5):
            next(data)
            gpus.draw(0)
    assert gpus.times_set == 0


def test_dropout_that_cudnn_keeps_is_warned_of_once(folder, monkeypatch):
    frozen = nn.LSTM(2, 2, 2, dropout=0.1).requires_grad_(False).eval()
    model = nn.ModuleDict({"plain": nn.LSTM(2, 2, 2), "frozen": frozen, "dropping": nn.GRU(2, 2, 2, dropout=0.1)})

    def said(name):
        with warnings.catch_warnings(record=True) as caught, tensorkeep.Run(folder / name) as run:
            warnings.simplefilter("always", StateWarning)
            run.track(model=model)
            run.save(1)
            run.save(2)
        return [str(warning.message) for warning in caught]

    assert not said("on the host")
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    (message,) = said("with cudnn")
    assert [line.strip() for line in message.splitlines()[1:]] == ["model.dropping, a GRU with dropout=0.1"]


# New tensors


class Cached(nn.Linear):
    """It has tensors that only training makes."""

    def __init__(self, trained=False):
        super().__init__(2, 2)
        self.extra, self.attribute, self.placeholder, self.order = None, None, torch.empty(0), None
        self.register_buffer("late", None)
        if trained:
            self.extra, self.attribute, self.placeholder = torch.rand(3), torch.rand(4), torch.rand(5)
            self.late, self.order = torch.rand(6), torch.rand(7)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def _load_from_state_dict(self, state, prefix, *rest):
        self.late = state.get(f"{prefix}late")
        super()._load_from_state_dict(state, prefix, *rest)


class Agent:
    def __init__(self, trained=False):
        self.baseline = torch.rand(8) if trained else None
        self.net = Cached(trained)


@pytest.fixture
def wanted_devices(monkeypatch):
    """By the length of each new vector, the device that it is made for. The machine seems to have a GPU."""
    wanted, allocate = {}, LiveDecoder.allocate

    def allocate_on_host(decoder, array, dtype, device):
        wanted[array.shape] = str(device)
        return allocate(decoder, array, dtype, "cpu")

    monkeypatch.setattr(LiveDecoder, "allocate", allocate_on_host)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    return lambda *lengths: [wanted[length,] for length in lengths]


def resume_agent(folder):
    def parts(agent):
        only = ["attribute", "placeholder", "order"]
        return {"agent": tensorkeep.Attributes(agent), "net": tensorkeep.Attributes(agent.net, only=only)}

    saved, fresh = Agent(trained=True), Agent()
    with saved_as_from_gpu(saved.net.order):
        resumed(folder, parts(saved), parts(fresh))
    assert_same([fresh.baseline, fresh.net.late], [saved.baseline, saved.net.late])


def test_new_tensors_follow_their_module_to_the_host(folder, wanted_devices):
    resume_agent(folder)
    assert wanted_devices(3, 4, 5, 6, 7, 8) == ["cpu"] * 6


def test_new_tensors_follow_their_module_to_another_gpu(folder, wanted_devices, monkeypatch):
    monkeypatch.setattr(walk, "device_of", lambda live: torch.device("cuda:1"))
    resume_agent(folder)
    assert wanted_devices(3, 4, 5, 6, 8) == ["cuda:1"] * 5
    assert wanted_devices(7) == ["cpu"]


def test_new_tensors_follow_their_submodule_in_a_model_on_two_gpus(folder, wanted_devices, monkeypatch):
    monkeypatch.setattr(walk, "device_of", lambda live: torch.device("cuda:0"))
    monkeypatch.setattr("tensorkeep.state.restore.decoder.device_of", lambda live: torch.device("cuda:1"))
    with saved_as_from_gpu():
        resumed(folder, {"model": nn.Sequential(Cached(trained=True))}, {"model": nn.Sequential(Cached())})
    assert wanted_devices(3, 6) == ["cuda:1"] * 2


def test_a_new_tensor_without_a_module_goes_to_the_gpu_in_use(folder, wanted_devices, monkeypatch):
    StandInGpus(monkeypatch).start(used=[2])
    with saved_as_from_gpu():
        resumed(folder, {"state": {"best": torch.rand(3)}}, {"state": {"best": None}})
    assert wanted_devices(3) == ["cuda:2"]


def test_an_optimizers_lists_follow_their_parameter(folder, wanted_devices):
    saved, fresh = (torch.optim.SGD([nn.Parameter(torch.rand(2))]) for _ in range(2))
    saved.state[saved.param_groups[0]["params"][0]]["history"] = [torch.rand(3)]
    with saved_as_from_gpu():
        resumed(folder, {"optimizer": saved}, {"optimizer": fresh})
    assert wanted_devices(3) == ["cpu"]


def test_an_optimizers_lists_leave_the_host_but_their_counters_stay(folder, wanted_devices, monkeypatch):
    made_for, placing_on, allocate = {}, LiveDecoder.placing_on, LiveDecoder.allocate

    def noting(decoder, array, dtype, device):
        made_for[array.shape] = str(device)
        return allocate(decoder, array, dtype, device)

    gpu = torch.device("cuda:1")
    monkeypatch.setattr(LiveDecoder, "allocate", noting)
    monkeypatch.setattr(LiveDecoder, "placing_on", lambda self, _, **options: placing_on(self, gpu, **options))
    saved, fresh = (torch.optim.SGD([nn.Parameter(torch.rand(2))]) for _ in range(2))
    saved.state[saved.param_groups[0]["params"][0]]["inner"] = {"step": torch.tensor(1), "history": [torch.rand(3)]}
    resumed(folder, {"optimizer": saved}, {"optimizer": fresh})
    assert made_for == {(): "cpu", (3,): "cuda:1", (2,): "cpu"}  # The last is the parameter, which no module holds.


# Memory


def trained_twice(folder):
    def tracking(run):
        model = network(0)
        optimizer = torch.optim.Adam(model.parameters())
        run.track(model=model, optimizer=optimizer)
        return model, optimizer

    with tensorkeep.Run(folder) as run:
        model, optimizer = tracking(run)
        for step in (1, 2):
            train_step(model, optimizer)
            run.save(step)
    run = tensorkeep.Run(folder)
    return run, tracking(run)[1]


@pytest.fixture
def moments_alive(monkeypatch):
    """Each time that a moment of the first weight is made, how many of them exist."""
    made, counts, empty_like = [], [], torch.empty_like

    def counting(template, **options):
        tensor = empty_like(template, **options)
        if tensor.shape == (8, 4):
            made.append(weakref.ref(tensor))
            counts.append(sum(reference() is not None for reference in made))
        return tensor

    monkeypatch.setattr(torch, "empty_like", counting)
    gc.disable()  # A collection that came by chance would hide a cycle.
    yield counts
    gc.enable()


@pytest.mark.parametrize("damaged", ["model/0.weight", "optimizer/state/0/exp_avg"])
def test_falling_back_frees_the_optimizer_state_of_the_failed_attempt(folder, moments_alive, damaged):
    run, _ = trained_twice(folder)
    flip_tensor(folder, 2, damaged)
    with run, pytest.warns(FallbackWarning):
        assert run.resume() == 1
    assert max(moments_alive) == 2


def test_a_second_resume_reads_into_the_optimizers_state(folder, moments_alive):
    run, optimizer = trained_twice(folder)
    with run:
        run.resume()
        run.resume(at=1)
    assert moments_alive == [1, 2]
    assert_same(optimizer.state_dict()["state"], tensorkeep.load(f"{folder}@1")["optimizer"]["state"])


# Another default device


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(6))


class DeviceSampler:
    """It notes the default device of each draw, as torch's `RandomSampler` depends on it."""

    def __init__(self):
        self.devices = set()

    def __iter__(self):
        for index in range(6):
            self.devices.add(torch.empty(0).device.type)
            yield index


@pytest.fixture
def default_is_meta():
    torch.set_default_device("meta")
    yield
    torch.set_default_device(None)
    del torch._GLOBAL_DEVICE_CONTEXT.device_context  # Otherwise `get_default_device` now raises in torch 2.7.


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_loader_resumes_under_another_default_device(folder, default_is_meta, streamed, workers):
    sampler = None if streamed else DeviceSampler()

    def loader():
        dataset = Counting() if streamed else range(6)
        return tensorkeep.ResumableLoader(DataLoader(dataset, 2, sampler=sampler, num_workers=workers, collate_fn=list))

    saved, fresh = loader(), loader()
    assert next(saved) == [0, 1]
    resumed(folder, {"data": saved}, {"data": fresh})
    assert list(fresh) == [[2, 3], [4, 5]]
    assert streamed or sampler.devices == {"meta"}


@pytest.mark.filterwarnings("ignore")
def test_files_load_to_the_host_under_another_default_device(tmp_path, file):
    state = {"coo": torch.eye(2).to_sparse(), "csr": torch.eye(2).to_sparse_csr(), "turned": torch.rand(3, 2).t()}
    torch.save(state, tmp_path / "state.pt")
    with torch.device("meta"):
        tensorkeep.save(state, file)
        loaded = [tensorkeep.load(file), tensorkeep.load(tmp_path / "state.pt")]
    assert_same(loaded, [state, state])
