"""Play many schedules, on every core: python -m simulation.soak 100000"""

import multiprocessing
import sys

from simulation.accidents import Accident
from simulation.cluster import Cluster, without_threads
from simulation.world import World, small_scale


def play(seeds, worlds=(World, Accident)):
    with small_scale():
        for seed in seeds:
            try:
                if World in worlds:
                    World(seed).play()
                if seed % 4 == 0:
                    Accident(seed).play()
            except Exception as error:
                raise AssertionError(f"schedule {seed}: {error!r}") from error
    return len(seeds)


def play_with_machines(seeds):
    with without_threads():
        for seed in seeds[::10]:
            try:
                Cluster(seed // 10).play()
            except Exception as error:
                raise AssertionError(f"schedule {seed // 10} on machines: {error!r}") from error
    return play(seeds)


if __name__ == "__main__":
    total, done = int(sys.argv[1]) if sys.argv[1:] else 100_000, 0
    with multiprocessing.Pool() as pool:
        for played in pool.imap(
            play_with_machines, [range(start, min(start + 1000, total)) for start in range(0, total, 1000)]
        ):
            print(f"{(done := done + played):,} schedules held", flush=True)
