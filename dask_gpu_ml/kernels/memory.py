"""Working arrays for kernels. They start on a cache line, which NumPy does not promise."""

import math
import threading
from typing import Any

import numpy as np

_LINE = 64
_HUGE_PAGE = 1 << 21  # NumPy asks Linux for these in allocations of twice the size
_KEPT_BYTES = 1 << 23

_per_thread = threading.local()


def _aligned(allocate: Any, boundary: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = allocate(size + boundary, np.uint8)
    first = -memory.ctypes.data % boundary
    return memory[first : first + size].view(dtype).reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return _aligned(np.zeros, _LINE, shape, dtype)


def result_array(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`numpy.empty`, on huge pages if it is large. A fault for each small page can cost more than the search."""
    large = math.prod(shape) * np.dtype(dtype).itemsize >= _HUGE_PAGE
    return _aligned(np.empty, _HUGE_PAGE, shape, dtype) if large else np.empty(shape, dtype)


def scratch(purpose: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array of stale values, which is this thread's until it next asks for one of the same ``purpose``.

    Dask's workers return freed memory at once, and would fault it in again for each block.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = getattr(_per_thread, purpose, None)
    if memory is None or len(memory) < size:
        memory = aligned_zeros((size,), np.uint8)
        if size <= _KEPT_BYTES:
            setattr(_per_thread, purpose, memory)
    return memory[:size].view(dtype).reshape(shape)
