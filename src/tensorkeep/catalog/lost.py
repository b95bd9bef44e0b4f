"""Find records that have been lost.

A writer commits only at the highest record plus one. So a gap among the records, a note above the highest, or data
above the highest plus one means that a record once existed and is gone.
"""

import itertools
from dataclasses import dataclass

from tensorkeep.catalog.by_name import has_record
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.errors import DamagedError
from tensorkeep.format.names import DATA, DATA_NAME, number_of
from tensorkeep.messages import command_line
from tensorkeep.storage.failures import attempting
from tensorkeep.storage.interface import Storage


@dataclass(frozen=True)
class LostRecords:
    storage: Storage
    gaps: list[range]
    """The missing numbers below the highest record, without those whose checkpoints had been removed."""
    above: range
    """The missing numbers above the highest record. A save would use them again, and inherit their notes."""

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __contains__(self, number: int) -> bool:
        return any(number in numbers for numbers in self.ranges)

    @property
    def ranges(self) -> list[range]:
        return [*self.gaps, self.above] if self.above else self.gaps

    def describe(self, numbers: range) -> str:
        if len(numbers) == 1:
            return f"the record of {self.storage.location}@#{numbers[0]} is missing"
        return f"the record of each checkpoint from {self.storage.location}@#{numbers[0]} to #{numbers[-1]} is missing"

    @property
    def advice(self) -> str:
        run = self.storage.identity
        return (
            f"Copy the missing files back, or rebuild them from a mirror with `{command_line('repair', run, '--from')} "
            f"MIRROR`, or give those checkpoints up with `{command_line('rm', '--lost', run)}`."
        )

    def require_none_above(self) -> None:
        if self.above:
            raise DamagedError(
                f"Nothing can be saved into {self.storage.location}: {self.describe(self.above)}, although other "
                f"files of the run remain. {self.advice}"
            )


def find_lost(catalog: Catalog, data_names: list[str] | None = None) -> LostRecords:
    """Refreshes the catalog if something seems to be lost, since a listing can miss a record that was made meanwhile.

    `data_names` is a listing of the data folder, for a caller that has one.
    """
    storage = catalog.storage
    with attempting(f"read the run {storage.location}"):
        if data_names is None:
            data_names = storage.names(DATA)
        highest_data = max((number_of(name, DATA_NAME) or 0 for name in data_names), default=0)
        highest_noted = catalog.highest_noted
        lost = _suspects(catalog, highest_noted, highest_data)
        if not lost:
            return lost
        lost = _suspects(catalog.refresh(), highest_noted, highest_data)

        # A network file system may serve a stale listing, and still find a file by its name.
        def is_confirmed(numbers: range) -> bool:
            return not has_record(storage, numbers[0])

        above = lost.above if lost.above and is_confirmed(lost.above) else range(0)
        return LostRecords(storage, list(filter(is_confirmed, lost.gaps)), above)


def record_damage(catalog: Catalog, lost: LostRecords | None = None) -> dict[int, str]:
    """The cause for each record that is unreadable or lost. A range of lost ones stands under its last number."""
    if lost is None:
        lost = find_lost(catalog)
    damage = {number: str(error) for number, error in catalog.unreadable.items()}
    damage |= {numbers[-1]: lost.describe(numbers) for numbers in lost.ranges}
    return dict(sorted(damage.items()))


def _suspects(catalog: Catalog, highest_noted: int, highest_data: int) -> LostRecords:
    """The records that are lost if the listings can be believed."""
    # Data at the highest record plus one alone is a save that is under way, or whose writer died.
    top = max(highest_noted, highest_data if highest_data > catalog.highest + 1 else 0)
    gaps = []
    if len(catalog.numbers) < catalog.highest:
        accounted_for = sorted(catalog.numbers | catalog.removed | {0})
        for before, after in itertools.pairwise(accounted_for):
            if before + 1 < after <= catalog.highest:
                gaps.append(range(before + 1, after))
    return LostRecords(catalog.storage, gaps, range(catalog.highest + 1, top + 1))
