import argparse
import copy
import dataclasses
import pickle

import numpy as np
import pytest
from omegaconf import OmegaConf

import tensorkeep
from tensorkeep import Config
from tensorkeep.values.settings import is_left_out

Inner = dataclasses.make_dataclass("Inner", ["depth"])
Outer = dataclasses.make_dataclass("Outer", ["lr", "model"])


@pytest.mark.parametrize(
    "source",
    [
        {"lr": 0.1, "model": {"depth": 2}},
        argparse.Namespace(lr=0.1, model={"depth": 2}),
        Outer(0.1, Inner(2)),
        OmegaConf.create({"lr": 0.1, "model": {"depth": "${oc.decode:'2'}"}}),
    ],
)
def test_sources(source):
    assert repr(Config(source)) == "Config(lr=0.1, model=Config(depth=2))"


def test_access():
    config = Config({"b": 1, "values": 2, "items": 3}, a=4)
    config.c = config["a"] + config.values
    del config.b, config["a"]
    assert (list(config), config.c, "b" in config) == (["values", "items", "c"], 6, False)
    assert config == copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) == {"values": 2, "items": 3, "c": 6}
    with pytest.raises(AttributeError, match="'lr'. It has: values, items, c"):
        _ = config.lr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(tmp_path, encoding):
    config, path = Config(name="é", model={"sizes": [1, 2]}), tmp_path / "config.json"
    config.to_json(path)
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert Config.from_json(path) == config


def test_bad_json_names_the_line(tmp_path):
    (path := tmp_path / "config.json").write_text('{\n"a": 1,\n}')
    with pytest.raises(tensorkeep.CheckpointError, match=r"config.json is not valid JSON.*line [23]"):
        Config.from_json(path)


def test_placeholders_are_told_from_settings(file):
    config = {"password": "hunter2", "url": "https://me:hunter2@host", "table": np.zeros(5000), "name": "<unk>"}
    tensorkeep.save({}, file, config=config)
    stored = tensorkeep.Checkpoint(file).config
    assert [name for name in config if is_left_out(stored[name])] == ["password", "url", "table"]
