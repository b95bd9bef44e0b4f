"""What an export does to each tensor, in whichever format."""

import fnmatch
import math
from collections.abc import Mapping
from typing import Any

import torch

from tensorkeep.blocks.datafile import SAFETENSORS_DTYPES
from tensorkeep.blocks.tree import Array
from tensorkeep.errors import MismatchError, choices
from tensorkeep.values.keys import has_prefix
from tensorkeep.values.memory import dtype_name

_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


class Conversion:
    def __init__(self, dtype: Any, rename: Mapping[str, str], trim: Mapping[str, int]) -> None:
        self.dtype, self.rename, self.trim = None if dtype is None else _floating_dtype(dtype), rename, trim

    def converted(self, name: str, array: Array) -> Array:
        shape, dtype = array.shape, array.dtype
        for rows in [rows for glob, rows in self.trim.items() if fnmatch.fnmatchcase(name, glob)][:1]:
            if not shape or not 0 < rows <= shape[0]:
                raise MismatchError(f"{name} has the shape {shape}, so it cannot be trimmed to {rows} rows.")
            shape = (rows, *shape[1:])
        width = array.nbytes // max(1, math.prod(array.shape))
        is_counter = name.rpartition(".")[2] == "step"  # an optimizer's would stop counting in a short float
        if self.dtype and "float" in dtype and not dtype.startswith("float4") and not is_counter:
            dtype, width = dtype_name(self.dtype), self.dtype.itemsize
        return Array(dtype, shape, math.prod(shape) * width)

    def check_keys(self, before: list[str], after: list[str]) -> None:
        if len(set(after)) < len(set(before)):
            raise MismatchError(
                f"rename gives two tensors the name {next(name for name in after if after.count(name) > 1)}."
            )
        idle = [glob for glob in self.trim if not fnmatch.filter(after, glob)]
        idle += [
            old for old, new in self.rename.items() if old != new and not any(has_prefix(name, old) for name in before)
        ]
        if idle:
            raise MismatchError(
                f"{choices(idle)} in trim or rename matches no tensor. The keys are {choices(before, 6)}."
            )


def _floating_dtype(dtype: Any) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    found = vars(torch).get(_ALIASES.get(name, name))
    if not isinstance(found, torch.dtype) or not found.is_floating_point or dtype_name(found) not in SAFETENSORS_DTYPES:
        raise ValueError(
            f"Cannot cast to {dtype!r}. Choose from: {choices(name for name in SAFETENSORS_DTYPES if 'float' in name)}."
        )
    return found
