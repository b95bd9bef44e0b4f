import pytest

import tensorkeep
from tensorkeep.saving.failure import Need, Sequel, SpoiledSaveError, after_failure
from tensorkeep.team.team import SilentRankError

RETRY, GO_ON, NEXT, RAISE = Sequel.RETRY, Sequel.GO_ON, Sequel.SAVE_NEXT_STEP, Sequel.RAISE
FINAL_ERRORS = [tensorkeep.ConflictError, tensorkeep.DamagedError, SilentRankError, KeyboardInterrupt]

# The error, whether the save has its bytes, what is left of `retry_for`, and what follows for each need in turn.
TABLE = [
    (tensorkeep.CheckpointError, True, 0, [RETRY, RETRY, RETRY, RETRY]),
    (tensorkeep.CheckpointError, True, 9, [GO_ON, GO_ON, RETRY, RETRY]),
    (tensorkeep.CheckpointError, False, 0, [NEXT, NEXT, RAISE, RAISE]),
    (tensorkeep.CheckpointError, False, 9, [GO_ON, GO_ON, RAISE, RAISE]),
    *[(SpoiledSaveError, has, left, [NEXT, NEXT, RAISE, RAISE]) for has in (True, False) for left in (0, 9)],
    *[(error, has, left, [RAISE] * 4) for error in FINAL_ERRORS for has in (True, False) for left in (0, 9)],
]


@pytest.mark.parametrize(("error", "can_repeat", "seconds_left", "sequels"), TABLE)
def test_what_follows_a_failure(error, can_repeat, seconds_left, sequels):
    assert [after_failure(need, error(), can_repeat=can_repeat, seconds_left=seconds_left) for need in Need] == sequels
