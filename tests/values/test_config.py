import argparse
import copy
import dataclasses
import functools
import pickle
from typing import Any

import attrs
import ml_collections
import numpy as np
import pydantic
import pydantic.v1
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


def with_pydantic(library, **fields):
    return library.create_model("Settings", **dict.fromkeys(fields, (Any, ...)))(**fields)


def with_attrs(**fields):
    return attrs.make_class("Settings", list(fields), slots=True)(**fields)


MODELS = {
    "pydantic": functools.partial(with_pydantic, pydantic),
    "pydantic 1": functools.partial(with_pydantic, pydantic.v1),
    "attrs": with_attrs,
    "ConfigDict": lambda **fields: ml_collections.ConfigDict(fields),
    "FrozenConfigDict": lambda **fields: ml_collections.FrozenConfigDict(fields),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_models_are_stored_by_their_fields_without_secrets(model, file, tmp_path):
    settings = model(lr=0.1, hub=model(api_key="hunter2", depth=2))
    assert repr(Config(settings).hub.depth) == "2" and isinstance(Config(settings).hub, Config)
    expected = {"lr": 0.1, "hub": {"api_key": "<redacted>", "depth": 2}}
    for config, stored in [(settings, expected), ({"in": [settings]}, {"in": [expected]})]:
        tensorkeep.save({}, file, config=config)
        assert tensorkeep.Checkpoint(file).config == stored and b"hunter2" not in file.read_bytes()
    Config(inner=settings).to_json(tmp_path / "config.json")
    assert Config.from_json(tmp_path / "config.json").inner.lr == 0.1


def test_what_pydantic_hides_stays_hidden(file):
    class Settings(pydantic.BaseModel, extra="allow"):
        login: pydantic.SecretStr
        private: str = pydantic.Field(exclude=True)
        database: pydantic.AnyUrl

    settings = Settings(login="hunter2", private="hunter2", database="postgres://me:hunter2@host", more=1)
    tensorkeep.save({}, file, config=settings)
    stored = tensorkeep.Checkpoint(file).config
    assert (list(stored), stored.login) == (["login", "database", "more"], "<redacted>")
    assert b"hunter2" not in file.read_bytes()


def test_references_of_ml_collections_are_resolved():
    settings = ml_collections.ConfigDict({"lr": 0.5, "unset": ml_collections.config_dict.required_placeholder(int)})
    settings.final_lr = settings.get_ref("lr") / 2
    assert Config(settings) == {"lr": 0.5, "final_lr": 0.25, "unset": None}


def test_a_model_in_a_dict_stays_what_it_is():
    settings = with_attrs(depth=2)
    assert Config(model=settings).model is settings
