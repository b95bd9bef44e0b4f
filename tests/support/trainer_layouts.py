"""The ways in which a Trainer spreads over CPU ranks."""

from support import sharding_tools, zero

LAYOUTS = {
    "ddp": {},
    "fsdp": {"fsdp": True, "fsdp_config": {"version": 2}},
    **{
        f"zero{stage}": {
            "deepspeed": sharding_tools.deepspeed_config({"stage": stage}, {}) | {"train_micro_batch_size_per_gpu": 2},
            "use_cpu": False,
        }
        for stage in (2, 3)
    },
}


def patches_for(layout):
    if "zero" not in layout:
        return sharding_tools.accelerate_with_fsdp()
    zero.start()
    return sharding_tools.accelerate_with_deepspeed()
