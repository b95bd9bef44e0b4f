"""Everything that we know of DeepSpeed's classes and attributes, most of which are private.

The tensors that an engine's optimizer updates are called masters. In mixed precision they are fp32 copies, and the
model's parameters are rounded from them.
"""

import contextlib
import gc
import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from tensorkeep.errors import UnsupportedValueError
from tensorkeep.tensors.shards import FlatShard

RESTORED_MICRO_STEPS = "_tensorkeep_restored_micro_steps"
"""The attribute in which a resume notes the count that it gave an engine."""
COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
ADAM_CLASSES = {"FusedAdam", "DeepSpeedCPUAdam"}
"""A config that asks for Adam gets the second with offloading, and the first without. Their state is the same."""

# DeepSpeed wraps the optimizer in one of these classes. Their subclasses keep their state in other places.
_ZERO_1_AND_2 = "DeepSpeedZeroOptimizer"
_ZERO_1_BF16 = "BF16_Optimizer"
_ZERO_3 = "DeepSpeedZeroOptimizer_Stage3"
_ZERO_3_WITHOUT_OPTIMIZER = "DeepSpeedZeRoOffload"
_HALF_FUSED = "FP16_Optimizer"
_HALF_UNFUSED = "FP16_UnfusedOptimizer"
_WRAPPERS = (_ZERO_1_AND_2, _ZERO_1_BF16, _ZERO_3, _ZERO_3_WITHOUT_OPTIMIZER, _HALF_FUSED, _HALF_UNFUSED)


@dataclass(frozen=True, eq=False)
class Slot:
    """This rank's elements of one parameter, within a flat tensor. There may be none."""

    parameter: torch.Tensor
    shape: tuple[int, ...]
    """The shape of the whole parameter. Under ZeRO-3 the parameter itself is empty."""
    start: int
    """Where the elements begin in the whole parameter."""
    offset: int
    """Where they begin in the flat tensor."""
    count: int

    def shard_of(self, flat: torch.Tensor, *, is_parameter: bool) -> FlatShard:
        return FlatShard(flat.detach().narrow(0, self.offset, self.count), self.start, self.shape, is_parameter)


@dataclass(frozen=True, eq=False)
class Master:
    """A tensor that the optimizer updates: one parameter, a copy of it, or a flat copy of several."""

    tensor: torch.Tensor
    group: int
    """The number of its parameter group."""
    slots: list[Slot]
    is_flat: bool
    is_split: bool
    """Whether each rank holds a different piece."""

    def view_of(self, slot: Slot, tensor: torch.Tensor, *, is_parameter: bool = False) -> torch.Tensor | FlatShard:
        """A view of one parameter's elements in `tensor`, which is the master's own or one of its moments."""
        if not self.is_flat:
            return tensor.detach()
        shard = slot.shard_of(tensor, is_parameter=is_parameter)
        return shard if self.is_split else shard.local.view(slot.shape)


def slot_in(parameter: torch.Tensor, shape: tuple[int, ...], position: int, size: int) -> Slot:
    """The slot of a parameter that begins at `position` in a flat tensor of `size` elements.

    The position is negative if the parameter begins on an earlier rank, and beyond the size if on a later one.
    """
    first, last = max(position, 0), min(position + math.prod(shape), size)
    if first >= last:
        return Slot(parameter, shape, start=0, offset=0, count=0)
    return Slot(parameter, shape, start=first - position, offset=first, count=last - first)


def engine_class() -> type | None:
    """None unless the program has imported DeepSpeed."""
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)


def is_engine_class(cls: type) -> bool:
    base = engine_class()
    return base is not None and issubclass(cls, base)


def live_engines() -> list[Any]:
    """A model and its optimizer do not know their engine, so this searches the heap.

    That takes tens of milliseconds, and misses an engine that was made before a `gc.freeze()`.
    """
    base = engine_class()
    if base is None:
        return []
    classes = [base]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    engines = [found for found in gc.get_referrers(*classes) if type(found) in classes]
    # An engine gets `flatten` late in its constructor, so one without it is left from a failed `deepspeed.initialize`.
    return [engine for engine in engines if "flatten" in vars(engine) and not vars(engine).get("_destroyed")]


def is_partitioned(parameter: torch.Tensor) -> bool:
    """Whether ZeRO-3 has taken this parameter's data."""
    return hasattr(parameter, "ds_id")


def is_under_zero(parameter: torch.Tensor) -> bool:
    """Whether ZeRO has taken this parameter's data, or keeps some of its master on this rank."""
    return is_partitioned(parameter) or getattr(parameter, "_hp_mapping", None) is not None


def is_zero_optimizer(value: Any) -> bool:
    base = getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "ZeROOptimizer", None)
    return base is not None and isinstance(value, base)


@contextlib.contextmanager
def known_version() -> Iterator[None]:
    """Explain what it means if an attribute is missing."""
    try:
        yield
    except AttributeError as error:
        version = sys.modules["deepspeed"].__version__
        raise UnsupportedValueError(
            f"DeepSpeed {version} keeps an engine's state in a way that tensorkeep does not know ({error}). "
            "Install DeepSpeed 0.20, or use engine.save_checkpoint."
        ) from error


@known_version()
def obstacle(engine: Any) -> str | None:
    """Why this engine cannot be saved or restored, with the remedy. None if it can."""
    mode = next(_unsupported_modes(engine), None)
    if mode:
        return (
            f"this DeepSpeed engine uses {mode}, which is not supported. Do without it, or use engine.save_checkpoint"
        )
    if getattr(engine.optimizer, "offloaded_states", None):
        return "engine.offload_states() has moved its state away. Call engine.reload_states() first"
    return None


def _unsupported_modes(engine: Any) -> Iterator[str]:
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    if any(offload is not None and offload.device == "nvme" for offload in offloads):
        yield "NVMe offload"
    if engine.pipeline_parallelism:
        yield "DeepSpeed's pipeline parallelism"
    if engine.has_moe_layers:
        yield "DeepSpeed's experts"
    if engine.mp_world_size > 1 or engine.autotp_size() > 1:
        yield "tensor parallelism"
    if engine.zero_partial_offload() < 1:
        yield "an offload_optimizer ratio below 1"
    if engine.zero_quantized_nontrainable_weights() or engine.optimized_linear_lora_enabled:
        yield "DeepSpeed's quantized or sharded frozen weights"
    if engine.random_ltd_enabled() or engine.curriculum_learning_enabled():
        yield "data_efficiency"
    if engine.is_deepcompile_active():
        yield "DeepCompile"
    is_wrapped = engine.optimizer is not engine.basic_optimizer
    if is_wrapped and _wrapper(engine) not in _WRAPPERS:
        yield _wrapper(engine)
        return
    optimizer = inner_optimizer(engine)
    if optimizer is None:
        return
    if any(group.get("use_muon") for group in optimizer.param_groups):
        yield "Muon"
    if type(optimizer).state_dict is not torch.optim.Optimizer.state_dict:
        yield f"{type(optimizer).__name__}, an optimizer with a state dict of its own"


def _wrapper(engine: Any) -> str:
    return type(engine.optimizer).__name__


def inner_optimizer(engine: Any) -> torch.optim.Optimizer | None:
    """The optimizer that updates the masters. None if the engine does not train."""
    if engine.basic_optimizer is None:
        return None
    is_wrapped = engine.optimizer is not engine.basic_optimizer
    optimizer: torch.optim.Optimizer = engine.optimizer.optimizer if is_wrapped else engine.optimizer
    return optimizer


@known_version()
def masters(engine: Any) -> list[Master]:
    """With the parameters in the order in which the optimizer was given them."""
    optimizer, wrapper = inner_optimizer(engine), engine.optimizer
    if optimizer is None:
        return []
    if _wrapper(engine) == _ZERO_1_AND_2:
        return list(_zero_1_and_2_masters(wrapper))
    if _wrapper(engine) == _ZERO_3:
        return list(_zero_3_masters(wrapper))
    if _wrapper(engine) == _ZERO_1_BF16:
        return list(_packed_masters(wrapper.fp32_groups_flat_partition, wrapper.bf16_groups, wrapper.dp_rank))
    if _wrapper(engine) == _HALF_FUSED:
        return list(_packed_masters(wrapper.fp32_groups_flat, wrapper.fp16_groups, rank=None))
    updated = [group["params"] for group in optimizer.param_groups]
    parameters = wrapper.fp16_groups if _wrapper(engine) == _HALF_UNFUSED else updated
    return list(_separate_masters(updated, parameters))


def _zero_1_and_2_masters(wrapper: Any) -> Iterator[Master]:
    """A group's parameters are laid end to end, perhaps reordered and with gaps, and each rank takes an equal piece."""
    for group, flat in enumerate(wrapper.single_partition_of_fp32_groups):
        # The parameters' `_hp_mapping` would be simpler, but it is wrong with `round_robin_gradients`.
        laid_out = map(id, wrapper.round_robin_bit16_groups[group])
        offsets = dict(zip(laid_out, wrapper.round_robin_bit16_offsets[group], strict=True))
        begin = dist.get_rank(wrapper.real_dp_process_group[group]) * len(flat)
        slots = [
            slot_in(parameter, tuple(parameter.shape), offsets[id(parameter)] - begin, len(flat))
            for parameter in wrapper.bit16_groups[group]
        ]
        yield Master(flat, group, slots, is_flat=True, is_split=True)


def _zero_3_masters(wrapper: Any) -> Iterator[Master]:
    """Each rank takes an equal piece of every parameter, and lays the pieces of a sub-group end to end."""
    for sub_group, flat in enumerate(wrapper.fp32_partitioned_groups_flat):
        slots, offset = [], 0
        for parameter in wrapper.fp16_groups[sub_group]:
            partition, slot = partition_of(parameter)
            slots.append(replace(slot, offset=offset))
            offset += len(partition)
        yield Master(flat, wrapper.sub_group_to_group_id[sub_group], slots, is_flat=True, is_split=True)


def _packed_masters(flats: list[torch.Tensor], groups: list[list[torch.Tensor]], rank: int | None) -> Iterator[Master]:
    """A group's parameters are laid end to end. `rank` says which piece of that this is, or None if it is all."""
    for group, (flat, parameters) in enumerate(zip(flats, groups, strict=True)):
        slots = []
        position = -(rank or 0) * len(flat)  # Positions count from the start of this rank's piece.
        for parameter in parameters:
            slots.append(slot_in(parameter, tuple(parameter.shape), position, len(flat)))
            position += parameter.numel()
        yield Master(flat, group, slots, is_flat=True, is_split=rank is not None)


def _separate_masters(updated: list[list[torch.Tensor]], groups: list[list[torch.Tensor]]) -> Iterator[Master]:
    for group, (tensors, parameters) in enumerate(zip(updated, groups, strict=True)):
        for tensor, parameter in zip(tensors, parameters, strict=True):
            slot = slot_in(parameter, tuple(parameter.shape), 0, parameter.numel())
            yield Master(tensor, group, [slot], is_flat=False, is_split=False)


def partition_of(parameter: Any) -> tuple[torch.Tensor, Slot]:
    """This rank's piece of a ZeRO-3 parameter in the model's dtype, which may end in padding, and the slot in it."""
    partition = parameter.ds_tensor
    begin = dist.get_rank(parameter.ds_process_group) * len(partition)
    return partition, slot_in(parameter, tuple(parameter.ds_shape), -begin, len(partition))


def unsplit_copies(engine: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Without ZeRO, each 16-bit parameter with its fp32 master."""
    if _wrapper(engine) in (_HALF_FUSED, _HALF_UNFUSED):
        for master in masters(engine):
            for slot in master.slots:
                copy = master.view_of(slot, master.tensor)
                assert isinstance(copy, torch.Tensor)
                yield slot.parameter, copy


@known_version()
def update_model(engine: Any) -> None:
    """Give the model the values of the masters, as the end of a step does. Under ZeRO this is collective."""
    if _wrapper(engine) in (_ZERO_1_AND_2, _ZERO_1_BF16):
        engine.optimizer.update_lp_params()
    elif _wrapper(engine) == _ZERO_3:
        for sub_group in range(len(engine.optimizer.fp32_partitioned_groups_flat)):
            engine.optimizer._reassign_or_swap_out_partitioned_parameters(sub_group)
        _gather_anew(engine.optimizer.parameter_offload, engine.module.parameters())
    elif _wrapper(engine) == _ZERO_3_WITHOUT_OPTIMIZER:
        _gather_anew(engine.optimizer, engine.module.parameters())
    for parameter, copy in unsplit_copies(engine):
        parameter.copy_(copy)


def _gather_anew(offload: Any, parameters: Iterable[Any]) -> None:
    """Drop every copy that ZeRO-3 has gathered from the old partitions. Persistent parameters are gathered again."""
    offload.partition_all_parameters()
    for parameter in parameters:
        parameter.ds_secondary_tensor = None
    if offload.persistent_parameters:
        offload.persistent_parameters[0].all_gather(offload.persistent_parameters)


@known_version()
def relink_moments(engine: Any) -> None:
    """Point `safe_get_full_optimizer_state` and its like at the optimizer's new tensors."""
    if _wrapper(engine) in (_ZERO_1_AND_2, _ZERO_1_BF16):
        engine.optimizer._hp_optimizer_states_linked = False
        if engine.optimizer.optimizer.state:  # Otherwise the first step does it.
            engine.optimizer._lazy_init_hp_params_optimizer_state()


@known_version()
def dynamic_loss_scaler(engine: Any) -> Any:
    """The object that has the `LOSS_SCALE_FIELDS`. None if the scale is a setting that never changes."""
    if _wrapper(engine) in (_ZERO_1_AND_2, _ZERO_3):
        scaler = engine.optimizer.loss_scaler
        return scaler if scaler.dynamic else None
    if _wrapper(engine) in (_HALF_FUSED, _HALF_UNFUSED):
        scaler = engine.optimizer.loss_scale_config
        return scaler if scaler.dynamic_loss_scale else None
    return None


@known_version()
def stateful_objects(engine: Any) -> dict[str, Any]:
    """What the engine holds that has a state dict, or None for each that it lacks."""
    grad_scaler = engine.torch_autocast_z0_gradscaler or getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    return {"lr_scheduler": engine.lr_scheduler, "grad_scaler": grad_scaler}


@known_version()
def accumulated_batches(engine: Any) -> int:
    """How many micro-batches have added their gradients since the last update, as far as the engine counts them."""
    if not engine.managed_gradient_accumulation():
        return int(engine._unmanaged_backward_count)
    if engine._is_gradient_accumulation_boundary is not None:  # The script says when to update.
        return 0
    if engine.micro_steps == vars(engine).get(RESTORED_MICRO_STEPS):  # Just resumed: no batch has been taken.
        return 0
    return int(engine.micro_steps % engine.gradient_accumulation_steps())
