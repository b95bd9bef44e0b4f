"""What is checked before a save of live objects, and what is refused."""

from collections.abc import Collection

from tensorkeep.errors import CheckpointError, ConflictError, warn
from tensorkeep.job.options import Options
from tensorkeep.messages import choices
from tensorkeep.run.breaks import dropped_parts
from tensorkeep.run.state import EngineState
from tensorkeep.team.gloo import from_all_ranks
from tensorkeep.team.team import Team


def require_not_partly_filled(state: EngineState, place: str) -> None:
    if state.is_partly_filled:
        raise CheckpointError(f"A resume of {place} failed halfway and left the objects partly filled. Resume again.")


def require_no_step_back(state: EngineState, place: str, step: int) -> None:
    if state.parent and step < state.parent.step:
        raise ConflictError(
            f"Cannot save step {step}: {place} is at step {state.parent.step}. Call resume() to go on from there, "
            "resume(at=STEP) to roll back, or choose another folder to start anew."
        )


def require_named_parts(options: Options, parts: Collection[str]) -> None:
    """The parts that `thin_to` and `delta` name must be among those that are saved."""
    for option, named in (("thin_to", options.policy.thin_to or ()), ("delta", options.delta)):
        unknown = [name for name in named if name not in parts]
        if unknown:
            raise ValueError(f"{option} names {choices(unknown)}, but the parts are {choices(parts)}.")


def review_parts(team: Team, state: EngineState, options: Options, names: list[str]) -> list[Warning]:
    """Compare the parts of a save with the options and with the resumed checkpoint. Collective.

    Returns the warnings that make this save a break, and gives any other at once.
    """
    if state.resumed_parts or not state.has_saved:
        names = from_all_ranks(team, names)  # The ranks may track different parts.
    if not state.has_saved:
        require_named_parts(options, names)
    resumed, state.resumed_parts = state.resumed_parts, {}
    if not state.resumed_from:
        return []
    source = state.resumed_from.source
    # A plain value may have been saved with `state=`, for that checkpoint alone, so its loss is no break.
    plain = [name for name, was_live in resumed.items() if not was_live]
    for warning in dropped_parts(plain, names, source, is_break=False):
        warn(warning)
    live = [name for name, was_live in resumed.items() if was_live]
    return dropped_parts(live, names, source, is_break=True)
