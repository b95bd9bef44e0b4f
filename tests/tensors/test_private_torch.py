"""What happens on a version of torch that lacks a private name which tensorkeep uses."""

import re
import sys
import warnings

import pytest
import torch
from support import assert_same, network, resumed, run_python
from support.ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import tensorkeep
from tensorkeep.errors import StateWarning
from tensorkeep.tensors.private_torch import store_of


def naming(thing):
    return f"torch {re.escape(torch.__version__)} has no .*{thing}"


@property
def absent(self):
    """Hides an attribute that a class inherits from C++, where it cannot be deleted."""
    raise AttributeError


def test_a_quantized_tensor_that_cannot_be_built_is_not_called_damaged(file, monkeypatch):
    tensorkeep.save({"weight": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)}, file)
    monkeypatch.delattr(torch, "_empty_affine_quantized")
    with pytest.raises(tensorkeep.CheckpointError, match=naming("_empty_affine_quantized")) as caught:
        tensorkeep.load(file)
    assert not isinstance(caught.value, tensorkeep.DamagedError)


def test_only_an_uncoalesced_tensor_needs_the_private_indices(file, monkeypatch):
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    monkeypatch.setattr(torch.Tensor, "_indices", absent, raising=False)
    with pytest.raises(tensorkeep.CheckpointError, match=naming("Tensor._indices")):
        tensorkeep.save({"sparse": sparse}, file)
    tensorkeep.save({"sparse": sparse.coalesce()}, file)
    assert tensorkeep.load(file)["sparse"].to_dense().tolist() == [3, 0, 0]


def test_a_misfit_is_reported_if_hooks_cannot_be_listed(file):
    tensorkeep.save(nn.Linear(2, 3), file)
    target = nn.Linear(2, 4)
    del target._load_state_dict_pre_hooks
    with pytest.raises(tensorkeep.MismatchError, match=r"saved \(3, 2\), live \(4, 2\)"):
        tensorkeep.load_into(target, file)


def test_a_scaler_that_cannot_be_reset_resumes_with_a_warning(folder):
    fresh = torch.amp.GradScaler("cpu", init_scale=2.0)
    del fresh._per_optimizer_states
    with pytest.warns(StateWarning, match=naming("_per_optimizer_states")):
        resumed(folder, {"scaler": torch.amp.GradScaler("cpu", init_scale=8.0)}, {"scaler": fresh})
    assert fresh.get_scale() == 8


def test_persistent_workers_that_cannot_be_dropped_warn_once():
    class OwnIteration(DataLoader):
        def __iter__(self):
            return iter(self.dataset)

    loader = OwnIteration(range(3), num_workers=1, persistent_workers=True)
    del loader._iterator
    data = tensorkeep.ResumableLoader(loader)
    with pytest.warns(StateWarning, match=naming("DataLoader._iterator")) as caught:
        assert [*data, *data] == [0, 1, 2, 0, 1, 2]
    assert len(caught) == 1


def test_one_process_needs_no_distributed_helper(file):
    code = """
import sys, torch, tensorkeep
del torch.distributed.distributed_c10d._get_process_group_store
sys.modules["torch.distributed.tensor._utils"] = None
saved, fresh = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
tensorkeep.save(saved, sys.argv[1])
tensorkeep.load_into(fresh, sys.argv[1])
assert torch.equal(saved.weight, fresh.weight)
"""
    run_python(code, file, fresh=True)


def train_ddp(folder, seed, total):
    """Returns the model, and the text of each `StateWarning`."""
    model = DistributedDataParallel(network(seed))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with warnings.catch_warnings(record=True) as caught, tensorkeep.Run(folder, save_every=1) as run:
        warnings.simplefilter("always")
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(total):
            optimizer.zero_grad()
            model(torch.full((2, model.module[0].in_features), float(step))).square().mean().backward()
            optimizer.step()
    return model, [str(warning.message) for warning in caught if warning.category is StateWarning]


def lose_distributed_helpers(rank, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(DistributedDataParallel, "_get_ddp_logging_data")
        _, (message,) = train_ddp(f"{folder}/unordered", 0, 3)
        assert re.search(naming("_get_ddp_logging_data"), message)

    saved, messages = train_ddp(f"{folder}/ordered", 0, 3)
    assert not messages
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.distributed.Reducer, "_autograd_hook")
        fresh, (message,) = train_ddp(f"{folder}/ordered", 1, 3)
        assert re.search(naming("_autograd_hook"), message)
    assert_same(dict(fresh.named_parameters()), dict(saved.named_parameters()))

    sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    with pytest.MonkeyPatch.context() as patch, tensorkeep.Run(f"{folder}/sharded") as run:
        patch.setitem(sys.modules, "torch.distributed.tensor._utils", None)
        with pytest.raises(tensorkeep.CheckpointError, match=naming("compute_local_shape_and_global_offset")):
            run.save(1, state={"sharded": sharded})

    assert isinstance(store_of(torch.distributed.group.WORLD), torch.distributed.Store)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.distributed.distributed_c10d, "_get_process_group_store")
        with pytest.raises(tensorkeep.CheckpointError, match=naming("_get_process_group_store")):
            store_of(torch.distributed.group.WORLD)


def test_ranks_warn_of_a_lost_bucket_order_and_name_what_they_need(tmp_path):
    on_ranks(2, lose_distributed_helpers, tmp_path)
