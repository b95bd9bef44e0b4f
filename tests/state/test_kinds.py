"""The registry of kinds, and the libraries that are entries in it."""

import re

import pytest
import torch
import torchmetrics
from support import ROOT
from torch import nn

import tensorkeep
from tensorkeep.state.kinds.kind import kind_of


class Counter:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Forwarding:
    def __getattr__(self, name):
        return getattr(Counter(), name)


class ForwardingScheduler(Forwarding):
    pass


def test_an_object_has_the_first_kind_that_matches():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    expected = [
        (model, "ModuleKind"),
        (tensorkeep.Trainable(model), "TrainableKind"),
        (optimizer, "OptimizerKind"),
        (torch.optim.lr_scheduler.StepLR(optimizer, 1), "SchedulerKind"),
        (ForwardingScheduler(), "SchedulerKind"),
        (torch.amp.GradScaler("cpu"), "GradScalerKind"),
        (torch.Generator(), "GeneratorKind"),
        (tensorkeep.Attributes(Counter()), "AttributesKind"),
        (Counter(), "ObjectKind"),
        (Forwarding(), "ObjectKind"),
        (type("Scheduler", (), {})(), "NoneType"),
    ]
    assert [(live, type(kind_of(live)).__name__) for live, _ in expected] == expected


def test_only_the_registry_imports_the_libraries():
    folder = ROOT / "src" / "tensorkeep" / "state"
    core = [path for path in folder.rglob("*.py") if not path.is_relative_to(folder / "libraries")]
    assert [path.name for path in core if re.search(r"from tensorkeep\.state\.libraries", path.read_text())] == [
        "registry.py"
    ]


@pytest.mark.parametrize("name", ["_update_count", "_computed"])
def test_a_private_name_that_torchmetrics_has_dropped_is_reported(file, name):
    metric = torchmetrics.MeanMetric()
    delattr(metric, name)
    with pytest.raises(tensorkeep.UnsupportedValueError, match=f"torchmetrics .* has no MeanMetric.{name}"):
        tensorkeep.save(metric, file)
