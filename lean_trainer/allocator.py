"""The host allocator's part in the speed of training on a CPU."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """Have glibc reuse buffers, for the rest of the process. It would give them back, and fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_TOP_PAD, 2**28)
        # Larger buffers must not grow the heap: an aligned one seldom fits the hole that the last one left.
        mallopt(M_MMAP_THRESHOLD, 2**25)
