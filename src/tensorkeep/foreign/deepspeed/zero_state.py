"""What ZeRO keeps for the trained parameters, and its form as an optimizer's state dict."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensorkeep.foreign.lazy import Lazy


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
