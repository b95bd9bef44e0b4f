"""Read borrowed blocks again in rotation, so that rot in a file that is never rewritten does not go unseen."""

from collections.abc import Iterable

from tensorkeep.blocks.damage import Damage
from tensorkeep.format.index import Block

ROUND = 50
"""The number of saves within which every borrowed block is read once."""


class Patrol:
    """Keeps the turn from one save to the next, and collects the damage that those saves find."""

    def __init__(self) -> None:
        self._turn: int | None = None
        self._found: dict[str, Damage] = {}

    def next_share(self, blocks: Iterable[Block], save_number: int) -> list[Block]:
        """The blocks to read again at this save. A block's turn depends only on its hash, not on the other blocks."""
        # Starting from the save's number keeps the rotation going through frequent restarts.
        self._turn = (save_number if self._turn is None else self._turn + 1) % ROUND
        return [block for block in blocks if int.from_bytes(block.hash[:4], "little") % ROUND == self._turn]

    def note(self, damage: Iterable[Damage]) -> None:
        self._found.update((found.file, found) for found in damage)

    def take_damage(self) -> list[Damage]:
        """One finding for each damaged file, since this was last asked."""
        found, self._found = self._found, {}
        return list(found.values())
