"""Tell the user where a run goes on, and warn of uses that are allowed but are more often mistakes."""

import logging

from tensorkeep.errors import UsageWarning, warn

logger = logging.getLogger("tensorkeep")


def announce_resume(source: str, step: int, mirror: str | None, last_step: int | None) -> None:
    """This is logged as a warning, since Python shows nothing milder unless the program sets logging up."""
    origin = f", which came from the mirror {mirror}" if mirror else ""
    rest = f" {_nothing_left(last_step)}" if last_step is not None and step >= last_step else ""
    logger.warning("Resumed %s at step %d%s.%s", source, step, origin, rest)


def announce_finished(place: str, step: int, last_step: int) -> None:
    logger.warning("%s is at step %d. %s", place, step, _nothing_left(last_step))


def _nothing_left(last_step: int) -> str:
    return f"The run is finished: steps({last_step}) has no step left to train."


def warn_of_repeated_step(step: int) -> None:
    warn(
        UsageWarning(
            f"Step {step} was begun and never ended, because of a break or an exception, so it comes again. If its "
            f"update was made, call end_step({step}) before steps(), or resume() to go back to the last checkpoint."
        )
    )


def warn_of_unsaved_logs(*, has_resumed: bool, has_schedule: bool) -> None:
    """For a run that was logged to, but neither saved nor ended a step."""
    if not has_resumed:
        warn(
            UsageWarning(
                "What was logged is not stored, since this Run neither resumed nor saved. To score a checkpoint "
                "from outside its training, use Checkpoint.add_metrics."
            )
        )
    elif has_schedule:
        warn(
            UsageWarning("Nothing was saved: save_every takes effect in steps() or end_step(), and neither was called.")
        )
