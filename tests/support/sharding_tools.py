"""Small trainings on two ranks, saved by DeepSpeed, the Trainer, Accelerate and Lightning in their own ways.

Each writes `NAME/`, and beside it `NAME.truth`: the weights and moments that the live objects held.
"""

import argparse
import contextlib
import os
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

MOMENTS = ("exp_avg", "exp_avg_sq")
_SMALL_BUCKETS = {"reduce_bucket_size": 100, "allgather_bucket_size": 100, "stage3_param_persistence_threshold": 0}
_BF16 = {"bf16": {"enabled": True}}
_FP16 = {"fp16": {"enabled": True, "loss_scale": 4}}
DEEPSPEED_CONFIGS = {
    "zero0": ({"stage": 0}, {}),
    "zero0-bf16": ({"stage": 0}, _BF16),
    "zero0-fp16": ({"stage": 0}, _FP16),
    "zero1": ({"stage": 1, "parameter_alignment": True}, {}),
    "zero1-bf16": ({"stage": 1}, _BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero2-bf16": ({"stage": 2}, _BF16),
    "round-robin": ({"stage": 2, "round_robin_gradients": True}, {}),
    "zero2-fp16": ({"stage": 2, "elastic_checkpoint": True}, _FP16),
    "zero3": ({"stage": 3, "sub_group_size": 10}, {}),
    "zero3-bf16": ({"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}, _BF16),
}


class Net(nn.Module):
    """It has odd sizes, a tied weight, a frozen layer, buffers, and a parameter with fewer elements than ranks."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.gain = nn.Parameter(torch.rand(1))
        self.words = nn.Embedding(7, 5)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.body = nn.Linear(5, 5)
        self.head = nn.Linear(5, 7)
        self.head.weight = self.words.weight
        self.register_buffer("shift", torch.rand(5))
        self.register_buffer("counts", torch.randint(100, (3,)))

    def forward(self, tokens):
        hidden = self.frozen(self.words(tokens))
        hidden = self.body(hidden + self.shift.to(hidden.dtype))
        return {"loss": (self.head(hidden) * self.gain).float().square().mean()}


def adam(model):
    trainable = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    weights = [(name, parameter) for name, parameter in trainable if name.endswith("weight")]
    others = [(name, parameter) for name, parameter in trainable if not name.endswith("weight")]
    return torch.optim.AdamW([{"params": weights}, {"params": others, "weight_decay": 0.0}], lr=0.01)


def _batches():
    return [{"tokens": torch.tensor([row % 7, 3, 5])} for row in range(8)]


def _save_truth(path, model, optimizer):
    def whole(tensor):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()

    state = {name: optimizer.state[value] for name, value in model.named_parameters() if value.requires_grad}
    moments = {name: {key: whole(entry[key]) for key in MOMENTS} for name, entry in state.items()}
    _write_truth(path, {name: whole(value) for name, value in model.state_dict().items()}, moments)


def _save_zero_truth(path, engine):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        weights = {name: value.clone() for name, value in engine.module.state_dict().items()}
    weights = {name: value.float() if value.is_floating_point() else value for name, value in weights.items()}
    if engine.zero_optimization_stage() < 3:
        # DeepSpeed links only the first group's moments to their parameters, unless it is made to look again.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    moments = {}
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            weights[name] = safe_get_full_fp32_param(parameter).clone()
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            moments[name] = {key: safe_get_full_optimizer_state(parameter, key).clone() for key in MOMENTS}
    _write_truth(path, weights, moments)


def _write_truth(path, weights, moments):
    if dist.get_rank() == 0:
        torch.save({"weights": weights, "moments": moments}, f"{path}.truth")
    dist.barrier()


def _start_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
    return deepspeed


def deepspeed_config(zero, precision):
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": _SMALL_BUCKETS | zero} | precision


def write_deepspeed(rank, root):
    deepspeed = _start_deepspeed()
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    for name, settings in DEEPSPEED_CONFIGS.items():
        model, path = Net(), f"{root}/{name}"
        optimizer = adam(model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        engine, *_ = deepspeed.initialize(
            None, model, optimizer, lr_scheduler=scheduler, config=deepspeed_config(*settings)
        )
        for batch in _batches()[rank::2][:2]:
            engine.backward(engine(**batch)["loss"])
            engine.step()
            engine.save_checkpoint(path, client_state={"epoch": 5})
        if name == "zero0":
            _save_truth(path, model, optimizer)
        elif name in ("zero0-bf16", "zero0-fp16", "round-robin"):  # DeepSpeed's getters misread the last.
            _write_truth(path, dict(model.state_dict()), {})
        else:
            _save_zero_truth(path, engine)
        if name in ("zero1", "zero3"):
            engine.save_checkpoint(f"{path}-unfrozen", exclude_frozen_parameters=True)
        if name == "zero3-bf16":
            engine.save_16bit_model(f"{root}/consolidated")
        if rank == 0 and name not in ("zero0", "zero0-bf16", "zero0-fp16", "zero1-bf16"):
            torch.save(get_fp32_state_dict_from_zero_checkpoint(path), f"{path}.script")
        if rank == 0 and name in ("zero2-bf16", "zero3", "round-robin"):
            _convert_to_universal(f"{path}/global_step2", f"{root}/universal-{name}/converted")
    _write_pipeline(deepspeed, f"{root}/pipeline")
    _write_accelerate_deepspeed(f"{root}/accelerate-deepspeed")
    _write_lightning_deepspeed(f"{root}/lightning-deepspeed")


def _convert_to_universal(source, target):
    from deepspeed.checkpoint import ds_to_universal

    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
    ds_to_universal.main(argparse.Namespace(input_folder=source, output_folder=target, **workers, **flags))


def _write_pipeline(deepspeed, path):
    model = deepspeed.PipelineModule([nn.Linear(2, 2), nn.Linear(2, 2)], num_stages=1)
    optimizer = torch.optim.AdamW(model.parameters())
    deepspeed.initialize(None, model, optimizer, config=deepspeed_config({"stage": 0}, {}))[0].save_checkpoint(path)


def reset_accelerate():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def _train_with_trainer(path, **arguments):
    from transformers import Trainer, TrainingArguments

    reset_accelerate()
    settings = {"max_steps": 2, "save_steps": 1, "logging_steps": 1, "per_device_train_batch_size": 1}
    quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = TrainingArguments(path, optim="adamw_torch", ddp_backend="gloo", **settings, **quiet, **arguments)
    model = Net()
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())  # safetensors refuses a tie.
    trainer = Trainer(model, arguments, train_dataset=_batches())
    trainer.train()
    return trainer


def _train_with_accelerator(accelerator, path):
    model = Net()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad]))
    accelerator.backward(model(**_batches()[0])["loss"])
    optimizer.step()
    accelerator.save_state(path)
    return model, optimizer


@contextlib.contextmanager
def accelerate_with_deepspeed():
    from accelerate.state import PartialState

    prepare = PartialState._prepare_backend
    on_cpu = mock.patch.object(PartialState, "_prepare_backend", lambda self, cpu, *rest: prepare(self, True, *rest))
    with on_cpu, mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"):
        yield


def _write_accelerate_deepspeed(path):
    from accelerate import Accelerator, DeepSpeedPlugin

    with accelerate_with_deepspeed():
        for stage in (2, 3):
            trained = Path(path).with_name(f"trainer-zero{stage}")
            trainer = _train_with_trainer(str(trained), deepspeed=deepspeed_config({"stage": stage}, {}))
            _save_zero_truth(trained, trainer.model_wrapped)
        reset_accelerate()
        plugin = DeepSpeedPlugin(hf_ds_config=deepspeed_config({"stage": 3}, {"gradient_accumulation_steps": 1}))
        engine, _ = _train_with_accelerator(Accelerator(deepspeed_plugin=plugin), path)
        _save_zero_truth(path, engine)


def _fit(path, strategy, shard=lambda net: None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, width=5):
            super().__init__()
            self.save_hyperparameters()
            self.net = Net()

        def configure_model(self):
            shard(self.net)

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad])

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(path, every_n_train_steps=1, save_top_k=-1, save_last=True)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=2, callbacks=saver, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(_batches()))
    return trainer


def _write_lightning_deepspeed(path):
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    class OnCpu(DeepSpeedStrategy):
        setup_environment = DDPStrategy.setup_environment
        root_device = torch.device("cpu", 0)

    with mock.patch("lightning.pytorch.strategies.deepspeed._validate_device_index_selection"):
        trainer = _fit(path, OnCpu(config=deepspeed_config({"stage": 2}, {}), process_group_backend="gloo"))
    _save_zero_truth(path, trainer.strategy.deepspeed_engine)


def write_fsdp(rank, root):
    _write_accelerate_fsdp(root)
    _write_lightning_fsdp(root)


def accelerate_with_fsdp():
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    initialize = AcceleratorState.__init__

    def as_fsdp(self, *arguments, fsdp_plugin=None, **options):
        """Accelerate shards only on a GPU."""
        initialize(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    return mock.patch.object(AcceleratorState, "__init__", as_fsdp)


def _write_accelerate_fsdp(root):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    with accelerate_with_fsdp():
        for kind in ("sharded", "full"):
            config = {"version": 2, "state_dict_type": f"{kind.upper()}_STATE_DICT"}
            trainer = _train_with_trainer(f"{root}/trainer-{kind}", use_cpu=True, fsdp=True, fsdp_config=config)
            assert isinstance(trainer.model.body.weight, DTensor)
            _save_truth(f"{root}/trainer-{kind}", trainer.model, trainer.optimizer)
            reset_accelerate()
            plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=config["state_dict_type"])
            path = f"{root}/accelerate-{kind}"
            model, optimizer = _train_with_accelerator(Accelerator(cpu=True, fsdp_plugin=plugin), path)
            assert isinstance(model.body.weight, DTensor)
            _save_truth(path, model, optimizer)


def _write_lightning_fsdp(root):
    from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    trainer = _fit(f"{root}/lightning-parallel", ModelParallelStrategy(2, 1), fully_shard)
    _save_truth(f"{root}/lightning-parallel", trainer.lightning_module, trainer.optimizers[0])

    class OnCpu(FSDPStrategy):
        def barrier(self, name=None):
            dist.barrier()

        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    trainer = _fit(f"{root}/lightning-fsdp", OnCpu(state_dict_type="sharded"))
    with FullyShardedDataParallel.summon_full_params(trainer.strategy.model):
        weights = {f"net.{name}": value.clone() for name, value in trainer.lightning_module.net.state_dict().items()}
    _write_truth(f"{root}/lightning-fsdp", weights, {})
