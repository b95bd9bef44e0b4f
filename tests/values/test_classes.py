import collections
import dataclasses
import enum
import fractions
import types

import pytest
import torch
from support import assert_same, run_python

import tensorkeep


def make_classes(prefix):
    """New classes each time, since a registration lasts."""
    settings = dataclasses.make_dataclass(f"{prefix}Settings", ["lr", "weight"], frozen=True)
    return settings, collections.namedtuple(f"{prefix}Pair", "a b"), enum.Flag(f"{prefix}Mode", "READ WRITE")


def test_unregistered_classes_are_opaque_and_save_again(file):
    settings, pair, mode = make_classes("Late")
    value = {mode.READ: settings(0.1, torch.ones(2)), "pairs": [pair(n, mode.READ | mode.WRITE) for n in range(1200)]}
    tensorkeep.save(value, file)
    loaded = tensorkeep.load(file)
    key, opaque = next(iter(loaded.items()))
    assert isinstance(opaque, tensorkeep.Opaque) and opaque.name.endswith("LateSettings")
    assert (opaque.lr, key["name"], loaded["pairs"][7].a) == (0.1, "READ", 7)
    tensorkeep.save(loaded, file)
    for cls in (settings, pair, mode):
        tensorkeep.register(cls)
    assert_same(tensorkeep.load(file), value)


def test_encode_and_decode(file):
    tensorkeep.register(
        fractions.Fraction,
        encode=lambda f: torch.tensor(f.as_integer_ratio()),
        decode=lambda t: fractions.Fraction(*t.tolist()),
    )
    tensorkeep.save([fractions.Fraction(1, 3)], file)
    assert tensorkeep.load(file) == [fractions.Fraction(1, 3)]


def test_a_plain_class_is_its_attributes(file):
    @tensorkeep.register
    class Slotted:
        __slots__ = ("count",)

        def __init__(self, count):
            self.count = count + 1

    tensorkeep.save(Slotted(1), file)
    assert tensorkeep.load(file).count == 2


def test_a_class_that_moved_or_changed(file):
    tensorkeep.save(tensorkeep.register(dataclasses.make_dataclass("Old", ["a"]), name="settings")(1), file)
    new = tensorkeep.register(dataclasses.make_dataclass("New", ["a", ("b", int, 5)]), name="settings")
    assert tensorkeep.load(file) == new(1, 5)
    tensorkeep.register(dataclasses.make_dataclass("Newer", ["a", "c"]), name="settings")
    with pytest.raises(tensorkeep.MismatchError, match="without its field 'c'"):
        tensorkeep.load(file)


def test_a_class_with_hidden_data_needs_encode():
    with pytest.raises(TypeError, match="encode="):
        tensorkeep.register(type("Table", (dict,), {}))


def test_loading_imports_nothing_that_the_file_names(file):
    tensorkeep.save(tensorkeep.Opaque("this.s", {"a": 1}, kind="dataclass"), file)
    run_python("import sys, tensorkeep; assert tensorkeep.load(sys.argv[1]).a == 1 and 'this' not in sys.modules", file)


STORED_NAMES = [
    "state.attributes.Attributes",
    "state.bundle.Bundle",
    "sources.checkpoint.Checkpoint",
    "values.config.Config",
    "state.report.LoadReport",
    "values.classes.Opaque",
    "state.loader.resumable.ResumableLoader",
    "run.run.Run",
    "state.trainable.Trainable",
    "transfer.averaging.average.average",
    "run.check.check_resume",
    "transfer.exporting.export.export",
    "sources.follow.follow",
    "sources.checkpoint.load",
    "state.load_into.load_into",
    "values.classes.register",
    "transfer.repair.repair.repair",
    "state.files.save",
]


@pytest.mark.parametrize("stored", STORED_NAMES)
def test_our_own_names_are_stored_as_released_wherever_their_code_is(file, monkeypatch, stored):
    ours = getattr(tensorkeep, stored.rpartition(".")[2])
    monkeypatch.setattr(ours, "__module__", "tensorkeep.elsewhere")
    tensorkeep.save(tensorkeep.Attributes(types.SimpleNamespace(code=[ours])), file)
    assert tensorkeep.load(file)["code"][0].name == f"tensorkeep.{stored}"


def test_a_users_class_does_not_take_the_stored_name_of_ours(file):
    tensorkeep.save(collections.namedtuple("Run", "a", module="train")(1), file)
    assert tensorkeep.load(file).name == "train.Run"
