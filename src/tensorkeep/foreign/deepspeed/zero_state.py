"""ZeRO's master weights and moments: in the ranks' optimizer files, or in a universal checkpoint's folders."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tensorkeep.foreign.deepspeed import rank_files
from tensorkeep.foreign.deepspeed.flat import Shapes, max_padding, split_joined, split_striped
from tensorkeep.foreign.failures import Unsupported, reading
from tensorkeep.foreign.folder import Folder
from tensorkeep.foreign.lazy import Lazy, loaded

PARAMETERS_FOLDER = "zero"
"""The subfolder of the tag that holds the parameters' folders. Only a universal checkpoint has it."""
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class ZeroState:
    """The master weights and the state of a ZeRO optimizer, as whole tensors by parameter name."""

    weights: dict[str, Lazy] = field(default_factory=dict)
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    """The parameter groups as they were saved. Their `params` stand for flat groups."""
    loss_scaler: Any = None
    why_unsplittable: str | None = None
    """Why the optimizer's state cannot be divided among the parameters, or None if it can."""

    def optimizer_state(self, flat_groups: Sequence[Sequence[str]]) -> dict[str, Any]:
        """Return a state dict of torch's, with names in place of positions. Each flat group lists its parameters."""
        remaining = iter(flat_groups)
        groups = []
        for group in self.groups:
            names = [name for _ in group["params"] for name in next(remaining)]
            groups.append(group | {"params": names, "param_names": list(names)})
        state = {name: self.state[name] for names in flat_groups for name in names if self.state.get(name)}
        return {"state": state, "param_groups": groups}


def is_scalar(value: Any) -> bool:
    return not isinstance(value, Lazy) or value.shape == ()


def untied(value: Any) -> Any:
    """Each parameter needs a step counter of its own, since the optimizer advances each in place."""
    return replace(value, identity=None) if isinstance(value, Lazy) else value


class _Rank(NamedTuple):
    """One rank's file. The lists of weights and states have an item for each flat group."""

    file: str
    world_size: int
    weights: list[Lazy]
    states: list[dict[str, Any]]
    groups: list[dict[str, Any]]
    paddings: list[list[int]] | None
    loss_scaler: Any


def read_partitioned(folder: Folder, names: list[str], flat_groups: Sequence[Shapes]) -> ZeroState:
    ranks = _read_ranks(folder, min(rank_files.optimizer_prefixes(names), default=""))
    first = ranks[0]
    is_zero3 = rank_files.is_zero3(names)
    if any(len(rank.weights) != len(flat_groups) for rank in ranks):
        raise Unsupported("has other parameter groups in its optimizer files than in its model file")

    def split(number: int, partitions: list[Lazy]) -> dict[str, Lazy]:
        shapes = flat_groups[number]
        if is_zero3:
            return split_striped(partitions, shapes)
        paddings = first.paddings[number] if first.paddings else [0] * len(shapes)
        return split_joined(partitions, shapes, paddings)

    zero = ZeroState(groups=first.groups, loss_scaler=first.loss_scaler, why_unsplittable=_why_unsplittable(ranks))
    for number in range(len(flat_groups)):
        zero.weights |= split(number, [rank.weights[number] for rank in ranks])
        if zero.why_unsplittable:
            continue
        for key, value in first.states[number].items():
            if is_scalar(value):
                values = {name: untied(value) for name in flat_groups[number]}
            else:
                values = split(number, [rank.states[number][key] for rank in ranks])
            for name, item in values.items():
                zero.state.setdefault(name, {})[key] = item
    return zero


def _read_ranks(folder: Folder, prefix: str) -> list[_Rank]:
    first = _read_rank(folder, prefix, 0)
    first_step = _step_of(first)
    ranks = [first]
    for number in range(1, first.world_size):
        rank = _read_rank(folder, prefix, number)
        if rank.world_size != first.world_size:
            raise rank_files.different_saves(
                folder, first.file, rank.file, f"it is of {rank.world_size} ranks, not {first.world_size}"
            )
        step = _step_of(rank)
        if None not in (step, first_step) and step != first_step:
            raise rank_files.different_saves(folder, first.file, rank.file, f"it is of step {step}, not {first_step}")
        ranks.append(rank)
    return ranks


def _read_rank(folder: Folder, prefix: str, number: int) -> _Rank:
    name = f"{prefix}zero_pp_rank_{number}_mp_rank_00_optim_states.pt"
    with reading(folder.place(name)):
        saved = rank_files.read_rank_file(folder, name).value["optimizer_state_dict"]
        counts = saved["partition_count"]  # This is one number, or one for each group.
        world_sizes = set(counts) if isinstance(counts, list) else {counts}
        if len(world_sizes) > 1 or saved.get("ds_zero_partition_groups"):
            raise rank_files.unsupported_feature(folder, "experts")
        if "fp32_flat_groups" in saved:  # ZeRO-3 has keys of its own.
            weights, inner = saved["fp32_flat_groups"], saved.get("optimizer_state_dict")
        else:
            weights, inner = saved["single_partition_of_fp32_groups"], saved.get("base_optimizer_state")
        states, groups = _states_and_groups(inner or [])
        paddings = saved.get("param_alignment_paddings")
        return _Rank(name, world_sizes.pop(), weights, states, groups, paddings, saved.get("loss_scaler"))


def _states_and_groups(inner: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Take the inner optimizer's state dict apart. An elastic checkpoint has only a list of states in its place."""
    if isinstance(inner, list):
        return inner, [{"params": [number]} for number in range(len(inner))]
    keys = [key for group in inner["param_groups"] for key in group["params"]]
    return [inner["state"].get(key, {}) for key in keys], inner["param_groups"]


def _step_of(rank: _Rank) -> int | None:
    """Return how many updates the optimizer has made, if it counts them."""
    for holder in (*rank.states, *rank.groups):
        if "step" in holder and is_scalar(holder["step"]):
            return int(loaded(holder["step"], rank.file))
    return None


def _why_unsplittable(ranks: list[_Rank]) -> str | None:
    """The optimizer's state can be divided among the parameters if each of its tensors has an element for each weight.

    If it cannot, return the reason, as a clause in which "it" is that state.
    """
    for rank in ranks:
        if len(rank.states) != len(rank.weights):
            return f"{rank.file} does not hold it for each group"
        for weights, state, first_state in zip(rank.weights, rank.states, ranks[0].states, strict=True):
            if state.keys() != first_state.keys():
                return f"{rank.file} holds other kinds of it than {ranks[0].file}"
            (count,) = weights.shape
            for key, value in state.items():
                if is_scalar(value):
                    continue
                if len(value.shape) != 1 or not count <= value.shape[0] <= count + max_padding(len(ranks)):
                    return f"its {key!r} cannot be divided among the parameters"
    return None


def read_universal(tag: Folder, flat_groups: Sequence[Shapes]) -> ZeroState:
    folder = tag.inside(PARAMETERS_FOLDER)
    common = rank_files.read_rank_file(folder, "optimizer_state.pt").value
    zero = ZeroState(groups=common["param_groups"], loss_scaler=common.get("loss_scaler"))
    # ZeRO-3's conversion writes no step for a parameter, but keeps rank 0's state of each flat group.
    flat_states = common.get("optimizer_state_dict", {}).get("state", {})
    for number, shapes in enumerate(flat_groups):
        counters = {key: value for key, value in flat_states.get(number, {}).items() if is_scalar(value)}
        for name, shape in shapes.items():
            zero.weights[name] = _read_tensor(folder, f"{name}/fp32.pt", shape)
            state: dict[str, Any] = {key: untied(value) for key, value in counters.items()}
            if folder.is_file(f"{name}/step.pt"):
                state["step"] = folder.read(f"{name}/step.pt").value
            zero.state[name] = state | {key: _read_tensor(folder, f"{name}/{key}.pt", shape) for key in _MOMENTS}
    return zero


def _read_tensor(folder: Folder, name: str, shape: tuple[int, ...]) -> Lazy:
    """The file holds a dict with the tensor, or after ZeRO-3 only the flat tensor."""
    with reading(folder.place(name)):
        saved = rank_files.read_rank_file(folder, name).value
        tensor: Lazy = saved["param"] if isinstance(saved, dict) else saved
        if math.prod(tensor.shape) != math.prod(shape):
            raise Unsupported(f"has the shape {tensor.shape}, where the model file has {shape}")
        return replace(tensor, shape=shape, kind="tensor", grad=False)
