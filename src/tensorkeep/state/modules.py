"""Plan the restore of a module.

One tensor can go by three spellings. Its *stored key* is the one in the checkpoint, its *live key* is the one in the
module's state dict, and its *name* is the live key without wrappers. Reports and messages use names.
"""

import collections
import functools
from typing import Any

import torch

from tensorkeep.errors import MismatchError, UsageWarning, choices
from tensorkeep.format.tree import Array, Entries, Node, Path, State, Text, fields, stored_shape, unwrap
from tensorkeep.state.buckets import replay_bucket_orders
from tensorkeep.state.hooks import rehearse_load
from tensorkeep.state.keys import Matching, Pairing, pair_keys, suggest_rename
from tensorkeep.state.plan import MODULES, Merge, Plan, is_tensor_node, live_identity
from tensorkeep.state.report import LoadReport
from tensorkeep.state.tensors import copy_overlap, decode_on_host, fill_live, same_bytes
from tensorkeep.state.wrappers import unwrapper
from tensorkeep.tensors import memory, private_torch
from tensorkeep.values import atoms


def plan_module(
    plan: Plan, module: torch.nn.Module, node: Node, path: Path, matching: Matching, merge: Merge
) -> LoadReport:
    plan.names.add_module("/".join(path), module)
    if not isinstance(unwrap(node), Entries):
        raise plan.mismatch(path, ["the saved value is no state dict"], "Name the part that holds the weights.")
    return _ModuleRestore(plan, module, node, path, matching).prepare(merge)


class _ModuleRestore:
    def __init__(self, plan: Plan, module: torch.nn.Module, node: Node, path: Path, matching: Matching) -> None:
        self.plan = plan
        self.module = module
        self.node = node
        self.path = path
        self.matching = matching
        self.stored = fields(node)
        self.live = module.state_dict()
        self.name_of = unwrapper(module)
        self.live_keys = {self.name_of(key): key for key in self.live}
        """The live key for each name."""

    def prepare(self, merge: Merge) -> LoadReport:
        pairing = self._pair_keys()
        report = LoadReport(renamed=pairing.renamed, skipped=pairing.skipped, unexpected=list(pairing.unexpected))
        pairs, misfits = self._compare_shapes(pairing, report)
        # A name is not missing if its tensor is tied to one that is loaded.
        filled = {self._identity(name) for name in pairs}
        report.missing.extend(name for name in pairing.missing if self._identity(name) not in filled)

        hooks_accept = False
        if misfits or report.missing or report.unexpected:
            hooks_accept = self._ask_hooks(pairs, pairing, report)
        self._refuse_what_does_not_fit(pairing, {} if hooks_accept else misfits, report)

        state = self._empty_state_dict(pairs)
        for name, stored_key in pairing.unexpected.items():
            if hooks_accept and name not in report.unexpected:  # A hook consumes this key.
                state[self._live_key_for_unknown(name)] = self.plan.decoder.value(self.stored[stored_key])
        state.update(self._paired_values(pairs, misfits, merge, report))
        self.plan.later(functools.partial(self._load, state), MODULES)

        loaded = pairs.keys() | (set(pairing.missing) - set(report.missing))
        report.loaded.extend(name for name in self.live_keys if name in loaded)
        return report

    def _load(self, state: dict[str, Any]) -> None:
        # Most tensors have been filled by now, and `state` holds the live tensors themselves. Copying one onto itself
        # costs nothing, and this call lets hooks and version upgrades run.
        self.module.load_state_dict(state, strict=False)
        if self.plan.same_ranks and isinstance(self.node, State) and self.node.settings:
            replay_bucket_orders(self.module, self.node.settings)
        if self.plan.resuming:
            self.module.zero_grad(set_to_none=True)

    def _is_weight(self, name: str) -> bool:
        """Whether this is a parameter or buffer with a shape, and not extra state or a lazy module's placeholder."""
        live = self.live[self.live_keys[name]]
        return (
            isinstance(live, torch.Tensor)
            and not name.endswith("_extra_state")
            and not torch.nn.parameter.is_lazy(live)
        )

    def _identity(self, name: str) -> object:
        """A key that is equal for the names of tied weights."""
        if self._is_weight(name):
            return live_identity(self.live[self.live_keys[name]])
        return name

    def _pair_keys(self) -> Pairing:
        try:
            pairing = pair_keys(self.stored, list(self.live_keys), self.matching)
        except MismatchError as error:
            raise self.plan.mismatch(self.path, [str(error)], "Use rename= or skip= to settle it.") from None
        unused = self.matching.unused_patterns(self.stored, self.live_keys)
        if unused:
            known = choices(self.live_keys, 6)
            message = f"{choices(unused)} in rename, skip or mismatch matches no key. They are {known}."
            self.plan.warnings.append(UsageWarning(message))
        return pairing

    def _compare_shapes(self, pairing: Pairing, report: LoadReport) -> tuple[dict[str, str], dict[str, str]]:
        """Returns the pairs that are not skipped, and a description of each one whose shapes do not fit."""
        pairs = dict(pairing.pairs)
        misfits = {}
        for name, stored_key in pairing.pairs.items():
            if not self._is_weight(name):
                continue
            node = self.stored[stored_key]
            saved, live = stored_shape(node), tuple(self.live[self.live_keys[name]].shape)
            if saved == live:
                continue
            action = self.matching.on_mismatch(name)
            if action == "skip":
                del pairs[name]
                report.skipped.append(name)
            elif saved is None:
                was_lazy = isinstance(node, Text) and node.kind == "uninitialized"
                how = "before its first use" if was_lazy else "as no tensor"
                misfits[name] = f"saved {how}, live {live}"
            elif _can_resize(saved, live, action):
                report.resized[name] = saved, live
            else:
                misfits[name] = f"saved {saved}, live {live}"
        return pairs, misfits

    def _ask_hooks(self, pairs: dict[str, str], pairing: Pairing, report: LoadReport) -> bool:
        """Whether the module has load hooks that accept the shapes. The keys that they settle leave the report."""
        offered = {self.live_keys[name]: key for name, key in pairs.items() if name not in report.resized}
        offered |= {self._live_key_for_unknown(name): key for name, key in pairing.unexpected.items()}
        state = self._empty_state_dict(pairs)
        for live_key, stored_key in offered.items():
            node = self.stored[stored_key]
            if isinstance(node, Array) and is_tensor_node(node):
                state[live_key] = torch.empty(node.shape, dtype=atoms.torch_dtype(node.dtype), device="meta")
            else:
                state[live_key] = self.live.get(live_key)
        outcome = rehearse_load(self.module, state)
        if outcome is None:
            return False
        missing_keys, unexpected_keys = outcome
        missing = set(map(self.name_of, missing_keys))
        unexpected = set(map(self.name_of, unexpected_keys))
        report.missing[:] = [name for name in report.missing if name in missing]
        report.unexpected[:] = [
            name for name in report.unexpected if name in unexpected or name.split(".")[0] in unexpected
        ]
        return True

    def _live_key_for_unknown(self, name: str) -> str:
        """For a name that the module lacks, put back the wrappers of the nearest submodule above it that does exist."""
        parent = name
        while parent:
            parent = parent.rpartition(".")[0]
            if parent in self._live_prefixes:
                rest = name.removeprefix(parent).lstrip(".")
                return f"{self._live_prefixes[parent]}.{rest}".lstrip(".")
        return name

    @functools.cached_property
    def _live_prefixes(self) -> dict[str, str]:
        """The path of each submodule with its wrappers, by its path without them."""
        return {self.name_of(prefix): prefix for prefix, _ in self.module.named_modules(remove_duplicate=False)}

    def _refuse_what_does_not_fit(self, pairing: Pairing, misfits: dict[str, str], report: LoadReport) -> None:
        problems = dict(misfits)
        # A load that fills nothing at all is refused even if it is not strict.
        nothing_fits = not pairing.pairs and bool(report.missing)
        rename = None
        if self.matching.strict or nothing_fits:
            for name in report.missing + report.unexpected:
                problems[name] = "live, not saved" if name in self.live_keys else "saved, not live"
            if problems:
                rename = suggest_rename(report.unexpected, report.missing)
        if not problems:
            return
        if rename and (nothing_fits or len(pairing.pairs) < len(report.missing)):
            arguments = f"rename={rename!r} to pair them"
        elif nothing_fits:
            arguments = 'rename= to pair the names, or match="order" to pair by position'
        else:
            globs = list(dict.fromkeys(self._glob_to_skip(name, problems) for name in problems))[:6]
            arguments = f"skip={globs!r} to load the other {len(pairing.pairs) - len(misfits)} tensors"
        if self.plan.resuming:
            advice = "Build the model as it was saved, or start a new run from its weights: call load_into with"
        else:
            advice = "Pass"
        width = min(max(map(len, problems)), 60)
        lines = [f"{name:<{width}}   {problem}" for name, problem in problems.items()]
        raise self.plan.mismatch(self.path, lines, f"{advice} {arguments}.")

    def _glob_to_skip(self, name: str, problems: dict[str, str]) -> str:
        """A glob for the name's whole submodule if nothing in that fits, and otherwise the name itself."""
        parent = name.rpartition(".")[0]
        siblings = (other for other in self.live_keys if other.startswith(f"{parent}."))
        if parent and all(sibling in problems for sibling in siblings):
            return f"{parent}.*"
        return name

    def _empty_state_dict(self, pairs: dict[str, str]) -> Any:
        """It carries the stored version of each submodule, which tells torch whether to upgrade that one's state."""
        state: Any = collections.OrderedDict()
        entries = unwrap(self.node)
        assert isinstance(entries, Entries)
        stored = self.plan.decoder.load(fields(entries.extra).get("_metadata"))
        if not isinstance(stored, dict):
            return state
        stored = {prefix: _without_assign_flag(entry) for prefix, entry in stored.items()}
        stored_prefixes = {name.rpartition(".")[0]: key.rpartition(".")[0] for name, key in pairs.items()}
        live_metadata = private_torch.metadata_of(self.live) or {}
        metadata = {}
        for live_prefix, live_entry in live_metadata.items():
            name = self.name_of(live_prefix)
            metadata[live_prefix] = stored.get(stored_prefixes.get(name, name), live_entry)
        private_torch.set_metadata(state, metadata)
        return state

    def _paired_values(
        self, pairs: dict[str, str], misfits: dict[str, str], merge: Merge, report: LoadReport
    ) -> dict[str, Any]:
        """The value to pass to `load_state_dict` for each live key that has a stored one."""
        values = {}
        first_stored_keys: dict[object, str] = {}
        for name, stored_key in pairs.items():
            live_key = self.live_keys[name]
            node, live = self.stored[stored_key], self.live[live_key]
            if not self._is_weight(name) or name in misfits:
                values[live_key] = merge(live, node, (*self.path, name))
                continue
            first_stored_key = first_stored_keys.setdefault(live_identity(live), stored_key)
            if first_stored_key == stored_key:
                values[live_key] = self._plan_weight(name, node, live, report)
            else:  # This is another name of a tied weight, which is filled only once.
                self._check_tie(first_stored_key, stored_key)
                values[live_key] = live
        return values

    def _plan_weight(self, name: str, node: Node, live: torch.Tensor, report: LoadReport) -> torch.Tensor:
        """Returns the live tensor if the plan fills it, or else a new one for `load_state_dict` to copy from."""
        if isinstance(node, Array) and node.dtype != memory.dtype_name(live.dtype):
            report.cast[name] = node.dtype, memory.dtype_name(live.dtype)
        if name in report.resized:
            self.plan.later(functools.partial(copy_overlap, live, decode_on_host(self.plan, node)), MODULES)
            return live
        if isinstance(node, Array) or live.is_meta:
            fill_live(self.plan, node, live, (*self.path, name))
            return live
        return decode_on_host(self.plan, node)

    def _check_tie(self, first: str, second: str) -> None:
        one, other = self.stored[first], self.stored[second]
        if isinstance(one, Array) and isinstance(other, Array) and one.tie is not None and one.tie == other.tie:
            return
        values = decode_on_host(self.plan, one), decode_on_host(self.plan, other)
        self.plan.read_new()
        if not same_bytes(*values):
            lines = [f"{first} and {second} are one live tensor, but were saved with different values"]
            raise self.plan.mismatch(self.path, lines, f"Untie them, or call load_into with skip=[{second!r}].")


def _can_resize(saved: tuple[int, ...], live: tuple[int, ...], action: str | None) -> bool:
    if saved == (1,) and live == ():  # Very old versions of torch saved scalars this way, and torch accepts them.
        return True
    return action == "overlap" and len(saved) == len(live)


def _without_assign_flag(entry: dict[str, Any]) -> dict[str, Any]:
    """A load with `assign=True` leaves this flag in the metadata, and torch would obey it in our load too."""
    return {name: value for name, value in entry.items() if name != "assign_to_params_buffers"}
