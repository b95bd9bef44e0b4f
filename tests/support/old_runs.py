"""Give a run a long past, much faster than saving would."""

import msgspec

from tensorkeep.blocks.parallel import in_parallel
from tensorkeep.catalog.catalog import Catalog
from tensorkeep.format.names import record_path, removal_path
from tensorkeep.format.seal import seal_json
from tensorkeep.storage.locations import open_storage


def age(location, saves):
    """Repeat the highest record until there are so many, and remove all but the last, as `keep_last` would have."""
    storage = open_storage(location)
    head = Catalog(storage).refresh().head

    def put(name, data):
        if storage.local_path(name) is None:
            storage.publish(name, data, "")
        else:  # without the syncs
            with open(storage.local_path(name), "wb") as file:
                file.write(data)

    def add(number):
        sequence = head.sequence + number - head.number
        record = msgspec.structs.replace(head, number=number, sequence=sequence, id=f"{number:032x}")
        put(record_path(number), seal_json(record))
        put(removal_path(number - 1), b"")

    in_parallel(add, range(head.number + 1, saves + 1), storage.traits.parallel_requests)
