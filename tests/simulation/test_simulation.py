import pytest
from simulation.accidents import Accident
from simulation.soak import play
from simulation.weakenings import WEAKENINGS
from simulation.world import World, small_scale
from support import slow


def test_seeded_interleavings_with_crashes_errors_and_power_cuts():
    assert play(range(1500)) == 1500


@pytest.mark.parametrize("world", [World, Accident])
@pytest.mark.parametrize("fault", [slow("crash"), slow("error"), "power"])
def test_a_fault_at_every_single_operation(world, fault):
    with small_scale():
        for seed in range(2):
            operations = world(seed, (0, None)).play()
            assert operations > 100
            for operation in range(1, operations + 1):
                world(seed, (operation, fault)).play()


@pytest.mark.parametrize("name", WEAKENINGS)
def test_the_simulation_turns_red(name):
    worlds = (Accident,) if "repair" in name else (World, Accident)
    with WEAKENINGS[name], pytest.raises(AssertionError, match=r"schedule \d+: (Assertion|Conflict)Error"):
        play(range(8000), worlds)
