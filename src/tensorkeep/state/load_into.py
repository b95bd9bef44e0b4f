"""`load_into`: put stored state into one live object, which may have changed since."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tensorkeep.blocks.contents import Contents, DraftContents
from tensorkeep.blocks.tree import Items, Node, Path, State, children, fields, find, is_state_dict, stored_shape, walk
from tensorkeep.errors import MismatchError, NotFoundError, UnsupportedValueError, bullet_lines, choices
from tensorkeep.sources.checkpoint import Source, target_of
from tensorkeep.sources.resolve import read_source
from tensorkeep.state.capture import Capture
from tensorkeep.state.keys import Matching, pair_keys
from tensorkeep.state.kinds import is_trackable
from tensorkeep.state.lenient import LenientCapture
from tensorkeep.state.optimizers import is_ordinary
from tensorkeep.state.plan import Plan
from tensorkeep.state.report import LoadReport
from tensorkeep.state.restore import Restore
from tensorkeep.state.wrappers import unwrapper
from tensorkeep.values.keys import listed
from tensorkeep.values.snapshot import Snapshots

_DEEPEST_WRAPPER = 3


def load_into(
    target: Any,
    source: Source | Mapping[str, Any] | Sequence[Source],
    *,
    part: str | None = None,
    strict: bool = True,
    rename: Mapping[str, str] | None = None,
    skip: str | Iterable[str] = (),
    mismatch: Mapping[str, str] | str | None = None,
    match: str = "name",
) -> LoadReport:
    """Load a module, an optimizer or another trackable object from any source, or from the first of a list that exists.

    Without `part`, the one state that fits is found. For a module, in this order: wrapper prefixes go, `rename`
    maps prefixes, `skip` leaves out globs, and `mismatch` says by glob whether another shape means `"overlap"` or
    `"skip"`. `strict=False` tolerates missing and unexpected keys. Nothing changes unless all of it fits.

        print(tensorkeep.load_into(model, "old/model_best.pth.tar", skip=["head.*"]))
    """
    by_glob = {"*": mismatch} if isinstance(mismatch, str) else dict(mismatch or {})
    matching = Matching(strict, dict(rename or {}), listed(skip), by_glob, match)
    _check_arguments(target, matching)
    if isinstance(source, Mapping):
        draft = LenientCapture().draft(source if isinstance(source, dict) else dict(source))
        draft = Snapshots().freeze(draft)  # it may be the target's own memory, under other names
        found = find(draft.tree, part) if part else ((), draft.tree)
        if found is None:
            raise NotFoundError(f"The mapping has no part {part!r}. It has: {choices(source)}.")
        return _load(target, DraftContents(draft, "The mapping"), *found, matching)
    chosen = _first_existing(source) if isinstance(source, (list, tuple)) else target_of(source)  # type: ignore[arg-type]
    return read_source(
        chosen,
        lambda opened: _load(target, opened.contents, *(opened.part(part) if part else ((), opened.tree)), matching),
    )


def _check_arguments(target: Any, matching: Matching) -> None:
    if not is_trackable(target):
        raise UnsupportedValueError(
            f"Cannot load into a {type(target).__name__}. The target comes first; wrap a plain object in Attributes."
        )
    if matching.match not in ("name", "order"):
        raise ValueError(f"match={matching.match!r} must be 'name' or 'order'.")
    if unknown := set(matching.mismatch.values()) - {"overlap", "skip"}:
        raise ValueError(f"mismatch takes 'overlap' or 'skip' for each glob, not {choices(unknown)}.")
    if not isinstance(target, torch.nn.Module) and matching != Matching(skip=[]):
        raise ValueError(
            f"strict, rename, skip, mismatch and match are for modules, and this is a {type(target).__name__}."
        )


def _first_existing(sources: Sequence[Source]) -> Any:
    causes = []
    for source in map(target_of, sources):
        try:
            return read_source(source, lambda opened: opened)
        except NotFoundError as error:
            causes.append(str(error))
    raise NotFoundError(f"None of the sources exists:{bullet_lines(causes)}")


def _load(target: Any, contents: Contents, path: Path, node: Node, matching: Matching) -> LoadReport:
    path, node = _fitting(contents.place, path, node, _scorer(target, matching))
    restore = Restore(Plan(contents, resuming=False))
    if isinstance(target, torch.nn.Module):
        report = restore.module(target, node, path, matching)
    else:
        restore.into(target, node, path)
        report = LoadReport(loaded=list(fields(node)) or ["/".join(path)])
    restore.finish().carry_out()
    return report


def _fitting(place: str, path: Path, node: Node, score: Callable[[Node], int]) -> tuple[Path, Node]:
    """The state that fits best. A score of 0 is of the right sort but does not fit, which its error will explain."""
    scores = {at: (score(inner), inner) for at, inner in walk(node, path, _DEEPEST_WRAPPER)}
    top = max(points for points, _ in scores.values())
    best = [at for at, (points, _) in scores.items() if points == top]
    if top < 0 or (path and path in best):
        return path, node
    if len(best) > 1:
        verdict = "Several parts of {} fit" if top else "No part of {} fits by its names"
        raise MismatchError(
            f"{verdict.format(place)}; nothing was changed. Pass part=, one of {choices('/'.join(at) for at in best)}."
        )
    return best[0], scores[best[0]][1]


def _scorer(target: Any, matching: Matching) -> Callable[[Node], int]:
    if isinstance(target, torch.optim.Optimizer):
        sizes = [len(group["params"]) for group in target.param_groups]
        return lambda node: int(_group_sizes(node) == sizes) if is_ordinary(node) else -1
    if not isinstance(target, torch.nn.Module):
        names, kind = fields(live := Capture().draft(target).tree).keys(), getattr(live, "kind", None)
        return lambda node: len(names & fields(node).keys()) + (isinstance(node, State) and node.kind == kind) or -1
    unwrap = unwrapper(target)
    shapes = {
        unwrap(key): tuple(value.shape) if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value) else None
        for key, value in target.state_dict().items()
    }

    def score(node: Node) -> int:
        stored = fields(node)
        if not is_state_dict(node) or "exp_avg" in stored:
            return -1
        try:
            pairs = pair_keys(stored, list(shapes), matching).pairs
        except MismatchError:
            return 0
        return sum(1 + (shapes[name] in (None, stored_shape(stored[key]))) for name, key in pairs.items())

    return score


def _group_sizes(node: Node) -> list[int]:
    groups = [fields(group)["params"] for _, group in children(fields(node)["param_groups"])]
    return [
        len(params.items) if isinstance(params, Items) else int(str(fields(params).get("count", 0)))
        for params in groups
    ]
