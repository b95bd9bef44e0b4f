"""The limits that keep a small file from taking much time or memory."""

from tensorkeep.foreign.failures import Unsupported
from tensorkeep.messages import format_size

TENSOR_ALLOWANCE = 1 << 30
STRUCTURE_ALLOWANCE = 1 << 22
"""The bytes that data may inflate to beyond its ratio. Parsing is slow, so what will be parsed is allowed fewer."""

_MAX_INFLATION = 100
_MAX_REPETITION = 20
_REPETITION_ALLOWANCE = 1_000_000


def check_inflation(inflated: int, packed: int, allowance: int) -> None:
    if inflated > _MAX_INFLATION * packed + allowance:
        raise Unsupported(
            f"would inflate from {format_size(packed)} to at least {format_size(inflated)}, past the limit of "
            f"{_MAX_INFLATION} times its size. If you trust it, store it without compression"
        )


class RepetitionBudget:
    """Bounds how much larger than a file's pickles their shared references make its value."""

    def __init__(self) -> None:
        self.spent = 0
        self._allowed = _REPETITION_ALLOWANCE

    def add_pickle(self, size: int) -> None:
        self._allowed += _MAX_REPETITION * size

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > self._allowed:
            raise Unsupported(f"has shared references that expand past the limit of {_MAX_REPETITION} times its size")
