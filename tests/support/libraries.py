"""Small trainings with other people's libraries. Each gives the parts to track, and a step that returns what it saw."""

import contextlib
import functools
import re
import sys
import warnings
from unittest import mock

import numpy as np
import torch
from torch import nn

import tensorkeep
from support import ROOT, assert_same

TIMM = ROOT / ".tools/timm"


def trace(build, folder, total, seed):
    torch.manual_seed(seed)
    np.random.seed(seed)  # Kron draws from NumPy's.
    parts, step = build()
    with tensorkeep.Run(folder) as run:
        run.track(**parts)
        return [step() for _ in run.steps(total)]


def assert_resumes(build, folder, stop=3, total=6):
    """The only thing that a user must be told to do is to register classes, and this does as it is told."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        unbroken = trace(build, f"{folder}/unbroken", total, seed=0)
        first = trace(build, f"{folder}/stopped", stop, seed=0)
        said = [str(warning.message) for warning in caught if warning.category is tensorkeep.StateWarning]
    assert all("tensorkeep.register(" in line for message in said for line in message.splitlines()[1:]), said
    for module, name in re.findall(r"is a ([\w.]+)\.(\w+): call tensorkeep.register", "".join(said)):
        tensorkeep.register(getattr(sys.modules[module], name))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", tensorkeep.CheckpointWarning)
        second = trace(build, f"{folder}/stopped", total, seed=1)
    assert_same(first + second, unbroken)


def offloading_to_host(monkeypatch):
    """Returns torchao's offloading optimizer, with stand-ins for the streams and pinned memory that it insists on."""
    from torchao.optim import cpu_offload

    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda *values, pin_memory=False, **rest: empty_like(*values, **rest))
    monkeypatch.setattr(cpu_offload, "get_available_devices", lambda: ["cuda"])
    stream = mock.NonCallableMock(["wait_stream", "record_event", "synchronize"])
    for name, stand_in in {"Stream": lambda: stream, "stream": mock.MagicMock(), "current_stream": mock.Mock()}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return cpu_offload.CPUOffloadOptimizer


def perceptron(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4))


def descent(model, optimizer, width=8):
    name = type(optimizer).__name__

    def step():
        inputs = torch.randn(16, width)

        def closure():
            optimizer.zero_grad()
            loss = (model(inputs) - 1).square().mean()
            loss.backward(create_graph=name in ("AdaHessian", "SophiaH"))
            return loss

        closure()
        optimizer.step(torch.enable_grad()(closure))
        with torch.no_grad():
            return model(inputs)

    return step


def plainly(model, optimizer, **options):
    return {"model": model, "optimizer": optimizer}, descent(model, optimizer, **options)


def adapter_on(base, width):
    model = nn.Sequential(base.requires_grad_(False), nn.Linear(width, 4))
    return plainly(model, torch.optim.Adam(model[1].parameters()), width=width)


def torchrl_loss(name):
    from tensordict import TensorDict
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl import modules, objectives

    class Critic(nn.Linear):
        def forward(self, observation, action):
            return super().forward(torch.cat([observation, action], -1))

    critic = modules.ValueOperator(Critic(5, 1), in_keys=["observation", "action"])
    if name == "DDPG":
        loss = objectives.DDPGLoss(modules.Actor(nn.Linear(3, 2)), critic)
    else:
        network = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
        policy = TensorDictModule(network, ["observation"], ["loc", "scale"])
        actor = modules.ProbabilisticActor(policy, ["loc", "scale"], distribution_class=modules.TanhNormal)
        loss = objectives.SACLoss(actor, critic, target_entropy=-2.0)
    updater, optimizer = objectives.SoftUpdate(loss, eps=0.9), torch.optim.Adam(loss.parameters())

    def step():
        ended = torch.zeros(8, 1, dtype=torch.bool)
        after = {"observation": torch.randn(8, 3), "reward": torch.randn(8, 1), "done": ended, "terminated": ended}
        batch = TensorDict({"observation": torch.randn(8, 3), "action": torch.rand(8, 2), "next": after}, [8])
        total = sum(value for key, value in loss(batch).items() if key.startswith("loss"))
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        updater.step()
        return total.detach()

    return {"loss": loss, "optimizer": optimizer}, step


def torchao_weights(config):
    from torchao import quantization

    base = nn.Sequential(nn.Linear(32, 32))
    quantization.quantize_(base, getattr(quantization, config)())
    return adapter_on(base, 32)


def torchao_optimizer(name):
    from torchao import optim

    model = perceptron(64)
    parts, step = plainly(model, getattr(optim, name)(model.parameters()), width=64)
    return parts, torch.compiler.set_stance("force_eager")(step)


def bitsandbytes_layer(bits):
    import bitsandbytes

    if bits == 8:
        return adapter_on(bitsandbytes.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu"), 64)
    with torch.random.fork_rng():  # The layer cannot load its quantization, so each start makes the same base.
        torch.manual_seed(0)
        base = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32).to("cpu")
    return adapter_on(base, 64)


def bitsandbytes_optimizer():
    import bitsandbytes

    model = perceptron(64)
    return plainly(model, bitsandbytes.optim.AdamW8bit(model.parameters()), width=64)


def baselines_agent(name):
    import stable_baselines3

    options = {"policy_kwargs": {"net_arch": [8]}, "batch_size": 8, "seed": torch.initial_seed()}
    if name == "PPO":
        agent = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", n_steps=16, n_epochs=1, **options)
    else:
        agent = getattr(stable_baselines3, name)(
            "MlpPolicy",
            "CartPole-v1" if name == "DQN" else "Pendulum-v1",
            buffer_size=200,
            learning_starts=8,
            **options,
        )

    def step():
        agent.learn(16, reset_num_timesteps=False)
        return [parameter.detach().clone() for parameter in agent.policy.parameters()]

    agent.learn(0)
    return {"agent": tensorkeep.Attributes(agent, exclude=["_logger"])}, step


def import_timm():
    sys.path.append(str(TIMM))
    with contextlib.suppress(RuntimeError):
        import torchvision  # noqa: F401
    if not hasattr(torch.ops.torchvision, "nms"):  # Its compiled part does not load beside every build of torch.
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
    import timm.optim
    import timm.scheduler
    import timm.utils

    return timm


def timm_training():
    timm = import_timm()
    model = timm.create_model("test_resnet", num_classes=4)
    optimizer = timm.optim.create_optimizer_v2(model, "lookahead_adamw", lr=0.01)
    optimizer.param_groups[0]["lookahead_k"] = 2
    scheduler = timm.scheduler.CosineLRScheduler(optimizer, t_initial=10)
    average, progress = timm.utils.ModelEmaV3(model, decay=0.5), {"epoch": 0}

    def step():
        images = torch.randn(2, 3, 32, 32)
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()
        progress["epoch"] += 1
        scheduler.step(progress["epoch"])
        average.update(model)
        return average(images).detach()

    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "average": average, "at": progress}, step


def metrics():
    import torchmetrics
    from torchmetrics import classification, wrappers

    scores = [classification.BinaryAccuracy(), classification.BinaryF1Score(), classification.BinaryAUROC()]
    parts = {
        "collection": torchmetrics.MetricCollection(scores),
        "extremes": wrappers.MinMaxMetric(classification.BinaryAccuracy()),
        "window": wrappers.Running(classification.BinaryAccuracy(), window=2),
    }

    parts["epochs"] = wrappers.MetricTracker(classification.BinaryAccuracy())

    def step():
        predictions, targets = torch.rand(20), torch.randint(2, (20,))
        parts["epochs"].increment()
        for metric in parts.values():
            metric.update(predictions, targets)
        return [parts["epochs"].compute_all(), *(metric.compute() for metric in parts.values())]

    return parts, step


def shuffled_stream():
    import datasets

    rows = datasets.Dataset.from_dict({"row": range(100)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=30)
    data = tensorkeep.ResumableLoader(torch.utils.data.DataLoader(rows, batch_size=10))
    return {"data": data}, lambda: next(data)["row"]


def sharpness_aware():
    from pytorch_optimizer import SAM

    model = perceptron()
    return plainly(model, SAM(model.parameters(), torch.optim.Adam))


def wrapped_optimizer(name):
    import pytorch_optimizer

    model = perceptron()
    optimizer = getattr(pytorch_optimizer, name)(torch.optim.Adam(model.parameters()))
    if name == "ScheduleFreeWrapper":
        optimizer.train()
    return plainly(model, optimizer)


_PROJECTED = {"rank": 2, "update_proj_gap": 2, "scale": 1.0, "projection_type": "std"}
_OPTIONS = {"ranger21": {"num_iterations": 20}, "bsam": {"num_data": 100}}
_OPTIONS |= dict.fromkeys(["galore", "fira", "apollo"], _PROJECTED)


def any_optimizer(name):
    import pytorch_optimizer

    model = perceptron()
    if name == "spectralsphere":  # It takes only matrices.
        model[0].bias = model[2].bias = None
    optimizer = pytorch_optimizer.create_optimizer(model, name, lr=0.01, **_OPTIONS.get(name, {}))
    if hasattr(optimizer, "train"):
        optimizer.train()
    return plainly(model, optimizer)


def _rows(build, *variants):
    return {f"{build.__name__} {variant}": functools.partial(build, variant) for variant in variants}


TRAININGS = {
    **_rows(torchrl_loss, "DDPG", "SAC"),
    **_rows(torchao_weights, "Int8WeightOnlyConfig", "IntxWeightOnlyConfig", "Float8WeightOnlyConfig"),
    **_rows(torchao_optimizer, "AdamW8bit", "AdamW4bit", "AdamWFp8"),
    **_rows(bitsandbytes_layer, 4, 8),
    **_rows(baselines_agent, "PPO", "DQN", "SAC"),
    **_rows(wrapped_optimizer, "Lookahead", "OrthoGrad", "TRAC", "ScheduleFreeWrapper"),
    **{build.__name__: build for build in (bitsandbytes_optimizer, metrics, shuffled_stream, sharpness_aware)},
}
