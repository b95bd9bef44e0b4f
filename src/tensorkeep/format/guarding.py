"""What a record holds of a guard: the course of its metric, and the recoveries so far."""

import msgspec


class Trend(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a guard remembers, so that a resumed one decides as an unbroken one would."""

    metric: str
    count: int = 0
    """How many ordinary values it has had."""
    level: float = 0.0
    """Their moving average."""
    rise: float = 0.0
    """How far they have lately got above it."""
    wobble: float = 0.0
    """Their mean distance from it."""
    sound_step: int = 0
    """The step of the last one."""
    bad_since: int | None = None
    """The step from which things have not been ordinary."""
    bad_count: int = 0
    trouble: str | None = None
    """What has happened, once it calls for a recovery."""
    is_spike: bool = False


class Rewind(msgspec.Struct, frozen=True, omit_defaults=True):
    """One recovery. The training went back to `back_to`, and passes over the data of `length` steps at `step`."""

    step: int
    back_to: int
    length: int
    cause: str
    batches: dict[str, int] = {}
    """By the path of each loader that drops batches, how many a step takes. If there is none, steps are left out."""
    stride: int = 1
    """By how much the number of the step goes up each time."""
    tries: int = 1
    watch_from: int = 0
    """From this step on, the replay looks at all tensors, to find out whether the trouble began before `step`."""
    has_reseeded: bool = False

    def describe(self) -> str:
        what = "batch" if self.batches else "step"
        passed = f"one {what}" if self.length == 1 else f"{self.length} {what}{'es' if self.batches else 's'}"
        return (
            f"{self.cause} at step {self.step}, so the guard went back to step {self.back_to}, and passes over "
            f"{passed} there (try {self.tries})."
        )
