"""Let the ranks agree on a name that no earlier start has used, through the store of their process group.

That store outlives a restart by `torchrun`, with whatever the ranks had put into it when one of them died. So each
rank makes up a random token, and trusts only an answer that is stored under that token.
"""

import os
import time
from typing import Any

from tensorkeep.errors import CheckpointError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


class SilentRankError(CheckpointError):
    """A rank has died, or is doing something else. No further exchange can succeed."""


def silent_rank(who: str, timeout: float) -> SilentRankError:
    return SilentRankError(
        f"{who} has died, or did not make the same call within {timeout:g} s. Every rank must call resume, save and "
        "end_step; for a run that one rank uses alone, pass group=False."
    )


def meet(store: Any, rank: int, size: int, timeout: float) -> str:
    """Rank 0 chooses the name. It answers each rank's latest token with it, until that rank has confirmed it."""
    token, backoff = os.urandom(8).hex(), _Backoff(timeout)
    if rank > 0:
        store.set(f"token/{rank}", token)
        while not store.check([f"answer/{token}"]):
            backoff.wait_for("Rank 0")
        name: str = store.get(f"answer/{token}").decode()
        store.set(f"{name}/confirmed/{rank}", "")
        return name
    waiting = list(range(1, size))
    while waiting:
        for other in waiting:
            if store.check([f"token/{other}"]):
                other_token = store.get(f"token/{other}").decode()
                store.set(f"answer/{other_token}", token)
        backoff.wait_for(f"Rank {waiting[0]}")
        waiting = [other for other in waiting if not store.check([f"{token}/confirmed/{other}"])]
    return token


class _Backoff:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._deadline, self._pause = timeout, time.monotonic() + timeout, _FIRST_PAUSE

    def wait_for(self, who: str) -> None:
        if time.monotonic() > self._deadline:
            raise silent_rank(who, self._timeout)
        time.sleep(self._pause)
        self._pause = min(1.5 * self._pause, _LONGEST_PAUSE)
