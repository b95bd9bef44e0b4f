import pytest
from simulation.cluster import FAULTS, Cluster, without_threads
from simulation.weakenings import ON_MACHINES, RARELY_NOTICED
from support import slow


def play(schedules):
    with without_threads():
        for schedule in schedules:
            try:
                Cluster(*schedule).play()
            except Exception as error:
                raise AssertionError(f"schedule {schedule}: {error!r}") from error


def at_every_operation(fault, seed=6, stride=1):
    with without_threads():
        operations = Cluster(seed, (0, None)).play()
    assert operations > 100
    return [(seed, (operation, fault)) for operation in range(1, operations + 1, stride)]


@pytest.mark.parametrize("count", [50, slow(1500)])
def test_machines_die_are_wiped_and_return(count):
    play((seed,) for seed in range(count))


def test_a_machine_is_wiped_at_operations_all_through_two_jobs():
    play(at_every_operation("wipe", stride=37))


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_every_single_operation(fault):
    play(at_every_operation(fault))


@pytest.mark.parametrize("name", [*ON_MACHINES, *map(slow, RARELY_NOTICED)])
def test_the_simulation_turns_red(name):
    with (ON_MACHINES | RARELY_NOTICED)[name], pytest.raises(AssertionError, match=r"schedule .*: AssertionError"):
        play((seed,) for seed in range(3000))
