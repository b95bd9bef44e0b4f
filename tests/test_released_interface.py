"""A program written against a release keeps working: names, arguments, flags and JSON keys may only be added.

At a release, `python tests/test_released_interface.py` records the interface again.
"""

import importlib
import inspect
import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import typer
from fixtures.write_format_1 import FOLDER
from support import cli, flip_bit, largest_file

import tensorkeep
from tensorkeep.cli.main import app

RECORDED = Path(__file__).parent / "fixtures" / "interface.json"
DOORS = ("lightning", "transformers", "accelerate", "dcp")
MODULES = ["tensorkeep", *(f"tensorkeep.integrations.{name}" for name in DOORS)]


def arguments_of(function):
    described = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        by_name = {parameter.KEYWORD_ONLY: "keyword", parameter.VAR_KEYWORD: "var_keyword"}
        place = by_name.get(parameter.kind, f"{parameter.kind.name.lower()} {position}")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        described.append(f"{parameter.name}{default}: {place}")
    return described


def python_interface():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value):
                found[f"{module.__name__}.{name}"] = arguments_of(value)
                continue
            public_bases = [base for base in value.__mro__ if base.__module__ in ("builtins", "tensorkeep.errors")]
            found[f"{module.__name__}.{name}"] = [f"is a {base.__name__}" for base in public_bases]
            for member, item in vars(value).items():
                if member == "__init__" or not member.startswith("_"):
                    is_method = inspect.isfunction(item) or isinstance(item, classmethod)
                    arguments = arguments_of(getattr(value, member)) if is_method else []
                    found[f"{module.__name__}.{name}.{member}"] = arguments
    return found


def flags():
    return {
        f"tensorkeep {name}": [
            f"{flag}{'' if parameter.required else f'={parameter.default!r}'}: {parameter.param_type_name}"
            + (f" {position}" if parameter.param_type_name == "argument" else "")
            for position, parameter in enumerate(command.params)
            for flag in parameter.opts
        ]
        for name, command in typer.main.get_command(app).commands.items()
    }


def keys_in(value, path=""):
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in {f"{path}/{name}", *keys_in(item, f"{path}/{name}")}}
    return {key for item in value for key in keys_in(item, path)} if isinstance(value, list) else set()


def json_keys():
    with tempfile.TemporaryDirectory() as scratch:
        run, damaged = (shutil.copytree(FOLDER / "mirrored", f"{scratch}/{name}") for name in ("run", "damaged"))
        flip_bit(largest_file(damaged, 1))
        flip_bit(f"{damaged}/checkpoints/00000002.json")
        torch.save({"weight": torch.tensor([torch.nan])}, old := f"{scratch}/old.pt")
        tensorkeep.save({"weight": torch.ones(1)}, new := f"{scratch}/new.safetensors")
        outputs = {
            "ls": cli("ls", damaged, "--json", status=1),
            "ls of a file": cli("ls", old, "--json"),
            "show": cli("show", new, "--json"),
            "verify": cli("verify", damaged, "--json", status=1),
            "diff": cli("diff", new, old, "--json", status=1),
            "plot": cli("plot", run, "--json"),
            "pin": cli("pin", f"{run}@2", "kept", "--json"),
            "unpin": cli("unpin", f"{run}@kept", "--json"),
            "prune": cli("prune", run, "--json"),
            "cp": cli("cp", run, f"{scratch}/copy", "--json"),
            "import": cli("import", old, f"{scratch}/imported", "--json"),
            "export": cli("export", new, f"{scratch}/out.pt", "--json"),
            "average": cli("average", new, new, "--out", f"{scratch}/mean.safetensors", "--json"),
            "repair": cli("repair", damaged, "--json", status=1),
            "ls of runs": cli("ls", run, damaged, "--json", status=1),
            "rm": cli("rm", f"{run}@2", "--json"),
        }
        return {
            f"{name} --json": sorted(key.replace(scratch, "") for key in keys_in(output))
            for name, output in outputs.items()
        }


SECTIONS = [python_interface, flags, json_keys]


@pytest.mark.parametrize("section", SECTIONS)
def test_nothing_that_was_released_is_gone_and_nothing_new_is_required(section):
    now = section()
    for name, released in json.loads(RECORDED.read_text())[section.__name__].items():
        assert name in now, f"{name} is gone"
        as_if_required = [re.sub(r"=.*: ", ": ", item) for item in now[name]]  # An argument may gain a default.
        assert [item for item in released if item not in now[name] + as_if_required] == [], name
        added = [item for item in now[name] if item not in released and ": " in item]
        assert [item for item in added if "=" not in item and ": var_" not in item] == [], name


if __name__ == "__main__":
    RECORDED.write_text(json.dumps({section.__name__: section() for section in SECTIONS}, indent=1) + "\n")
