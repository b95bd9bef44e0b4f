"""One small model and its optimizer, laid out over ranks in each way that torch has."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import Replicate

import tensorkeep

WIDTH, DEPTH = 6, 4
# On gloo, the 1F1B of torch 2.7 waits for only one of the transfers that it starts together.
SCHEDULE = pipelining.ScheduleGPipe if torch.__version__ < "2.8" else pipelining.Schedule1F1B


class Stack(nn.Module):
    """A stage keeps some of the layers, under the names that they have in the whole model."""

    def __init__(self, seed, numbers=range(DEPTH)):
        super().__init__()
        torch.manual_seed(seed)
        layers = {str(number): nn.Linear(WIDTH, WIDTH) for number in range(DEPTH)}
        self.layers = nn.ModuleDict({str(number): layers[str(number)] for number in numbers})

    def forward(self, inputs):
        for layer in self.layers.values():
            inputs = layer(inputs).tanh()
        return inputs


def groups_of(model):
    parameters = list(model.named_parameters())
    return [
        {"params": [parameter for name, parameter in parameters if "weight" in name]},
        {"params": [parameter for name, parameter in parameters if "weight" not in name], "lr": 0.02},
    ]


class Layout:
    def __init__(self, name, seed):
        self.name, self.schedule = name, None
        if name.startswith("stages"):
            self._split_into_stages(seed)
        else:
            self.model = Stack(seed)
        if name in ("ddp", "zero redundancy"):
            self.model = nn.parallel.DistributedDataParallel(self.model)
        elif name == "fsdp":
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        elif name == "fsdp1":
            self.model = FullyShardedDataParallel(self.model, device_id=torch.device("cpu"), use_orig_params=True)
            FullyShardedDataParallel.set_state_dict_type(self.model, StateDictType.SHARDED_STATE_DICT)
        if name == "zero redundancy":
            self.optimizer = ZeroRedundancyOptimizer(groups_of(self.model), torch.optim.AdamW, lr=0.01, foreach=False)
        else:
            self.optimizer = torch.optim.AdamW(groups_of(self.model), lr=0.01, foreach=False)

    def _split_into_stages(self, seed):
        mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("stage", "inner"))
        stage, cut = mesh["stage"].get_local_rank(), 1 if "uneven" in self.name else 2
        self.model = Stack(seed, range(cut, DEPTH) if stage else range(cut))
        if "fsdp" in self.name:
            fully_shard(self.model, mesh=mesh["inner"])
        elif "tp" in self.name:
            for layer in self.model.layers.values():
                parallelize_module(layer, mesh["inner"], ColwiseParallel(output_layouts=Replicate()))
        runner = pipelining.PipelineStage(self.model, stage, 2, torch.device("cpu"), group=mesh.get_group("stage"))
        self.schedule, self.stage = SCHEDULE(runner, 2, loss_fn=nn.functional.mse_loss), stage

    def step(self, number):
        inputs = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(number))
        self.optimizer.zero_grad()
        if self.schedule is None:
            nn.functional.mse_loss(self.model(inputs), inputs).backward()
        elif self.stage == 0:
            self.schedule.step(inputs)
        else:
            self.schedule.step(target=inputs)
        self.optimizer.step()

    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def train(self, folder, total, parts=None):
        with tensorkeep.Run(folder, group=False if self.name == "alone" else None, timeout="60s") as run:
            run.track(**parts or self.parts())
            for number in run.steps(total):
                self.step(number)
        return self

    def state(self):
        """This rank's weights, moments and rates, each whole and by its name."""
        if self.name == "fsdp1":
            options = dcp.StateDictOptions(full_state_dict=True)
            weights, optimizer = dcp.get_state_dict(self.model, self.optimizer, options=options)
            moments = {f"{name} {key}": value for name, of in optimizer["state"].items() for key, value in of.items()}
            return weights | moments
        found, optimizer = {}, getattr(self.optimizer, "optim", self.optimizer)
        rates = {parameter: group["lr"] for group in self.optimizer.param_groups for parameter in group["params"]}
        for name, parameter in getattr(self.model, "module", self.model).named_parameters():
            found[name], found[f"{name} lr"] = parameter, torch.tensor(rates[parameter])
            found |= {f"{name} {key}": value for key, value in optimizer.state.get(parameter, {}).items()}
        return {
            name: (value.full_tensor() if isinstance(value, DTensor) else value).detach()
            for name, value in found.items()
        }


class Stateful:
    """As written for `torch.distributed.checkpoint`, with flat keys that are the same under any layout."""

    options = dcp.StateDictOptions(flatten_optimizer_state_dict=True)

    def __init__(self, layout):
        self.model, self.optimizer = layout.model, layout.optimizer

    def state_dict(self):
        weights, optimizer = dcp.get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": weights, "optimizer": optimizer}

    def load_state_dict(self, state):
        arguments = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        dcp.set_state_dict(self.model, self.optimizer, options=self.options, **arguments)
