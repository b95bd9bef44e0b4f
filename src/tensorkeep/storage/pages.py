"""Memory in huge pages, where the system has them.

Such memory is much cheaper to touch for the first time, and lets the disk take larger requests.
"""

import contextlib
import ctypes
import functools
import mmap
import sys
from typing import Any

_HUGE_PAGE = 2 << 20
_MADV_WIPEONFORK = 18


def allocate_pages(nbytes: int) -> mmap.mmap:
    if sys.platform != "linux":
        return mmap.mmap(-1, nbytes)
    memory = mmap.mmap(-1, nbytes + -nbytes % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    # If forked loader workers shared these pages, the next write to each would have to copy it.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    return memory


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Ask for huge pages behind memory that another allocator made, and that is about to be written in full."""
    skipped = -address % _HUGE_PAGE
    if sys.platform == "linux" and nbytes - skipped >= _HUGE_PAGE:
        length = (nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _libc().madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None)
