"""Real DeepSpeed engines on CPU ranks. Call these in the processes of `ranks.on_ranks`, on every rank."""

import functools
import gc
import logging
import os

import torch
import torch.distributed as dist


@functools.cache
def start():
    """Import DeepSpeed, and give it the process group that exists."""
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ.setdefault("LOCAL_RANK", os.environ["RANK"])
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # Torch computes in fp16 on any CPU, if slowly.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
    gc.freeze()  # DeepSpeed collects garbage many times for each engine, which takes long with all that is imported.
    return deepspeed


def engine_for(model, stage, precision="fp32", *, optimizer="adamw", scheduler=None, zero=(), **config):
    """`optimizer` may be one, or None for an engine that does not train. `zero` adds to `zero_optimization`."""
    if optimizer == "adamw":
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    # The default buckets take gigabytes, and by default small parameters are not split.
    small = {"reduce_bucket_size": 100, "allgather_bucket_size": 100, "stage3_param_persistence_threshold": 0}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": stage, **small, **dict(zero)},
        "gradient_clipping": 0,  # At stage 0 it fails on a scalar parameter.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 8, "loss_scale_window": 2},
        **config,
    }
    return start().initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def model_weights(engine):
    """The whole state dict that the forward pass sees, in the model's precision."""
    parameters = dict(engine.module.named_parameters(remove_duplicate=False))
    state = {key: value for key, value in engine.module.state_dict().items() if key not in parameters}
    for name, parameter in parameters.items():
        if parameter.numel() or not hasattr(parameter, "ds_id"):
            state[name] = parameter.detach().clone()
        else:
            with start().zero.GatheredParameters([parameter]):
                state[name] = parameter.detach().clone()
    return {key: value.clone() if torch.is_tensor(value) else value for key, value in state.items()}


def full_weights(engine):
    """The whole state dict, with the fp32 master of each parameter that has one."""
    state = model_weights(engine)
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        if parameter.requires_grad and engine.basic_optimizer is not None:
            if engine.zero_optimization():
                state[name] = start().utils.safe_get_full_fp32_param(parameter).clone()
            else:
                state[name] = _master_without_zero(engine, parameter).detach().clone()
    return state


def full_moments(engine, key):
    """One of the optimizer's moments, such as `exp_avg`, by the name of each parameter that trains."""
    trained = {name: parameter for name, parameter in engine.module.named_parameters() if parameter.requires_grad}
    if not engine.zero_optimization():
        state = engine.basic_optimizer.state
        return {
            name: state[_master_without_zero(engine, parameter)][key].clone() for name, parameter in trained.items()
        }
    if engine.zero_optimization_stage() < 3:
        # DeepSpeed makes these links as soon as the first group has stepped, and so misses the other groups.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    gather = start().utils.safe_get_full_optimizer_state
    return {name: gather(parameter, key).clone() for name, parameter in trained.items()}


def _master_without_zero(engine, parameter):
    if engine.optimizer is engine.basic_optimizer:
        return parameter
    for halves, masters in zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True):
        for half, master in zip(halves, masters, strict=True):
            if half is parameter:
                return master
    raise LookupError("The optimizer does not have this parameter.")
