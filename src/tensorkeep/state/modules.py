"""Plan the restore of a module."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

from tensorkeep.blocks.tree import Array, Entries, Node, Path, State, Text, fields, stored_shape, unwrap
from tensorkeep.errors import MismatchError, choices
from tensorkeep.state.buckets import replay_bucket_orders
from tensorkeep.state.hooks import rehearse_load
from tensorkeep.state.keys import Matching, Pairing, pair_keys, suggest_rename
from tensorkeep.state.plan import MODULES, Plan, live_identity
from tensorkeep.state.report import LoadReport
from tensorkeep.state.tensors import copy_overlap, decode_on_host, fill_live, same_bytes
from tensorkeep.state.wrappers import unwrapper
from tensorkeep.values import atoms, memory

Merge = Callable[[Any, Node, Path], Any]
"""Gives the value to pass to `load_state_dict`, from the live one and the stored one."""


def plan_module(
    plan: Plan, module: torch.nn.Module, node: Node, path: Path, matching: Matching, merge: Merge
) -> LoadReport:
    plan.names.add_module("/".join(path), module)
    if not isinstance(unwrap(node), Entries):
        raise plan.mismatch(path, ["the saved value is no state dict"], "Name the part that holds the weights.")
    return _ModuleRestore(plan, module, node, path, matching).prepare(merge)


class _ModuleRestore:
    def __init__(self, plan: Plan, module: torch.nn.Module, node: Node, path: Path, matching: Matching) -> None:
        self.plan, self.module, self.node, self.path, self.matching = plan, module, node, path, matching
        self.stored = fields(node)
        self.live = module.state_dict()
        self.plain = unwrapper(module)
        self.keys = {self.plain(key): key for key in self.live}
        """The module's own key for each name."""

    def prepare(self, merge: Merge) -> LoadReport:
        try:
            pairing = pair_keys(self.stored, list(self.keys), self.matching)
        except MismatchError as error:
            raise self.plan.mismatch(self.path, [str(error)], "Use rename= or skip= to settle it.") from None
        if idle := self.matching.idle(self.stored, self.keys):
            message = f"{choices(idle)} in rename, skip or mismatch matches no key. They are {choices(self.keys, 6)}."
            self.plan.warnings.append(UserWarning(message))
        report = LoadReport(renamed=pairing.renamed, skipped=pairing.skipped)
        pairs, misfits = self._sort_by_shape(pairing, report)
        tied = {self._identity(name) for name in pairs}
        report.missing.extend(name for name in pairing.missing if self._identity(name) not in tied)
        report.unexpected.extend(pairing.unexpected)
        extra = self._leave_to_hooks(pairs, pairing, report) if misfits or report.missing or report.unexpected else None
        self._check(pairing, {} if extra is not None else misfits, report)
        state = self._new_state(pairs)
        for key, stored_key in (extra or {}).items():
            state[key] = self.plan.decoder.value(self.stored[stored_key])
        sources: dict[object, str] = {}
        for name, stored_key in pairs.items():
            node, live = self.stored[stored_key], self.live[self.keys[name]]
            if not self._is_weight(name) or name in misfits:
                state[self.keys[name]] = merge(live, node, (*self.path, name))
            elif (first := sources.setdefault(self._identity(name), stored_key)) != stored_key:
                self._check_tie(first, stored_key)
                state[self.keys[name]] = live
            else:
                state[self.keys[name]] = self._weight(name, node, live, report)
        report.loaded.extend(
            name for name in self.keys if name in pairs or (name in pairing.missing and name not in report.missing)
        )
        self.plan.later(lambda: self._load(state), MODULES)
        return report

    def _load(self, state: dict[str, Any]) -> None:
        # Copying a tensor onto itself costs nothing, and hooks and version upgrades get to run.
        self.module.load_state_dict(state, strict=False)
        if self.plan.same_ranks and isinstance(self.node, State) and self.node.settings:
            replay_bucket_orders(self.module, self.node.settings)
        if self.plan.resuming:
            self.module.zero_grad(set_to_none=True)

    def _is_weight(self, name: str) -> bool:
        live = self.live[self.keys[name]]
        return (
            isinstance(live, torch.Tensor)
            and not name.endswith("_extra_state")
            and not torch.nn.parameter.is_lazy(live)
        )

    def _identity(self, name: str) -> object:
        live = self.live[self.keys[name]]
        return live_identity(live) if self._is_weight(name) else name

    def _sort_by_shape(self, pairing: Pairing, report: LoadReport) -> tuple[dict[str, str], dict[str, str]]:
        """The pairs to load, and a line for each whose shapes do not fit."""
        pairs, misfits = dict(pairing.pairs), {}
        for name, stored_key in pairing.pairs.items():
            node = self.stored[stored_key]
            if not self._is_weight(name):
                continue
            saved, live = stored_shape(node), tuple(self.live[self.keys[name]].shape)
            if saved == live:
                continue
            action = self.matching.on_mismatch(name)
            if action == "skip":
                del pairs[name]
                report.skipped.append(name)
            elif (action == "overlap" and saved is not None and len(saved) == len(live)) or (
                saved == (1,) and live == ()
            ):
                report.resized[name] = saved, live
            else:
                other = (
                    "before its first use"
                    if isinstance(node, Text) and node.kind == "uninitialized"
                    else "as no tensor"
                )
                misfits[name] = f"saved {other if saved is None else saved}, live {live}"
        return pairs, misfits

    def _leave_to_hooks(self, pairs: dict[str, str], pairing: Pairing, report: LoadReport) -> dict[str, str] | None:
        """If the module's hooks make the load fit, the further stored keys that they take."""
        stand_ins = self._new_state(pairs)
        offered = {self.keys[name]: key for name, key in pairs.items() if name not in report.resized}
        extra = {self._own_key(name): key for name, key in pairing.unexpected.items()}
        for key, stored_key in (offered | extra).items():
            node = self.stored[stored_key]
            if isinstance(node, Array) and node.kind in ("tensor", "parameter"):
                stand_ins[key] = torch.empty(node.shape, dtype=atoms.torch_dtype(node.dtype), device="meta")
            else:
                stand_ins[key] = self.live.get(key)
        outcome = rehearse_load(self.module, stand_ins)
        if outcome is None:
            return None
        missing, unexpected = ({self.plain(key) for key in keys} for keys in outcome)
        report.missing[:] = [name for name in report.missing if name in missing]
        report.unexpected[:] = [
            name for name in report.unexpected if name in unexpected or name.split(".")[0] in unexpected
        ]
        return {self._own_key(name): key for name, key in pairing.unexpected.items() if name not in report.unexpected}

    def _own_key(self, name: str) -> str:
        """Put the live wrappers back into a name that the module does not have, going by its nearest neighbour."""
        parent = name
        while parent:
            parent = parent.rpartition(".")[0]
            if parent in self._prefixes:
                return f"{self._prefixes[parent]}.{name.removeprefix(parent).lstrip('.')}".lstrip(".")
        return name

    @functools.cached_property
    def _prefixes(self) -> dict[str, str]:
        return {self.plain(prefix): prefix for prefix, _ in self.module.named_modules(remove_duplicate=False)}

    def _check(self, pairing: Pairing, misfits: dict[str, str], report: LoadReport) -> None:
        nothing_fits = not pairing.pairs and bool(report.missing)
        absent = report.missing + report.unexpected if self.matching.strict or nothing_fits else []
        if not misfits and not absent:
            return
        problems = misfits | {name: "live, not saved" if name in self.keys else "saved, not live" for name in absent}
        width = min(max(map(len, problems)), 60)
        lines = [f"{name:<{width}}   {problem}" for name, problem in problems.items()]
        rename = suggest_rename(report.unexpected, report.missing) if absent else None
        if rename and (nothing_fits or len(pairing.pairs) < len(report.missing)):
            remedy = f"rename={rename!r} to pair them"
        elif nothing_fits:
            remedy = 'rename= to pair the names, or match="order" to pair by position'
        else:
            globs = list(dict.fromkeys(self._glob(name, problems) for name in problems))[:6]
            remedy = f"skip={globs!r} to load the other {len(pairing.pairs) - len(misfits)} tensors"
        resuming = "Build the model as it was saved, or start a new run from its weights: call load_into with"
        raise self.plan.mismatch(self.path, lines, f"{resuming if self.plan.resuming else 'Pass'} {remedy}.")

    def _glob(self, name: str, problems: dict[str, str]) -> str:
        parent = name.rpartition(".")[0] + "."
        return parent + "*" if parent != "." and all(n in problems for n in self.keys if n.startswith(parent)) else name

    def _new_state(self, pairs: dict[str, str]) -> Any:
        """An empty state dict with the stored module versions, under the live modules' names."""
        state: Any = collections.OrderedDict()
        entries = unwrap(self.node)
        assert isinstance(entries, Entries)
        stored = self.plan.decoder.load(fields(entries.extra).get("_metadata"))
        if isinstance(stored, dict):
            # Torch takes this flag from the metadata, where an earlier load with assign=True leaves it.
            stored = {
                k: {n: v for n, v in meta.items() if n != "assign_to_params_buffers"} for k, meta in stored.items()
            }
            parents = {name.rpartition(".")[0]: key.rpartition(".")[0] for name, key in pairs.items()}
            state._metadata = {
                prefix: stored.get(parents.get(self.plain(prefix), self.plain(prefix)), live)
                for prefix, live in getattr(self.live, "_metadata", {}).items()
            }
        return state

    def _weight(self, name: str, node: Node, live: torch.Tensor, report: LoadReport) -> torch.Tensor:
        if isinstance(node, Array) and node.dtype != memory.dtype_name(live.dtype):
            report.cast[name] = node.dtype, memory.dtype_name(live.dtype)
        if name in report.resized:
            value = decode_on_host(self.plan, node)
            self.plan.later(lambda: copy_overlap(live, value), MODULES)
        elif isinstance(node, Array) or live.is_meta:
            fill_live(self.plan, node, live, (*self.path, name))
        else:
            return decode_on_host(self.plan, node)
        return live

    def _check_tie(self, first: str, second: str) -> None:
        one, other = self.stored[first], self.stored[second]
        if isinstance(one, Array) and isinstance(other, Array) and one.tie is not None and one.tie == other.tie:
            return
        values = decode_on_host(self.plan, one), decode_on_host(self.plan, other)
        self.plan.read_new()
        if not same_bytes(*values):
            lines = [f"{first} and {second} are one live tensor, but were saved with different values"]
            raise self.plan.mismatch(self.path, lines, f"Untie them, or call load_into with skip=[{second!r}].")
