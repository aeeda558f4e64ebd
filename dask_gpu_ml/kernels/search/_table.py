"""The original rows, in as many arrays as they came in, as kernels reach them: by address.

One compiled kernel then serves every dtype and any number of arrays, and nothing is copied together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compile import inner, kernel
from ._intrinsics import pointer

STORED = tuple(map(np.dtype, (np.float64, np.float32, np.float16, np.int8, np.uint8)))
FLOAT64, FLOAT32, FLOAT16, INT8, UINT8 = range(5)


def storable(arrays: Sequence[Any]) -> list[Any]:
    """Row-major arrays of one dtype that kernels read, copied only if they are not that already."""
    arrays = [array.view(np.uint8) if array.dtype == bool else array for array in arrays]
    dtype = np.result_type(*{array.dtype for array in arrays})
    dtype = dtype if dtype in STORED else np.promote_types(dtype, np.float32)
    return [array.astype(dtype, order="C", copy=False) for array in arrays]


class Table(NamedTuple):
    """Valid while its arrays live."""

    addresses: np.ndarray
    starts: np.ndarray  # each array's first row, and the total
    dtype: int
    columns: int
    row_bytes: int
    next_copy: np.ndarray  # for each row, the next that equals it or -1; empty if copies are not linked

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray], next_copy: np.ndarray | None = None) -> "Table":
        first = arrays[0]
        return cls(
            np.array([array.ctypes.data for array in arrays], np.int64),
            np.cumsum([0, *map(len, arrays)], dtype=np.int64),
            STORED.index(first.dtype),
            first.shape[1],
            first.shape[1] * first.itemsize,
            frozen(np.empty(0, np.int64) if next_copy is None else next_copy),
        )


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only view. Arrays that travelled are read-only, and Numba would compile again for the other kind."""
    view = array.view()
    view.flags.writeable = False
    return view


@inner()
def doubles(array: np.ndarray) -> Any:
    return pointer(array.ctypes.data, np.float64)


@inner()
def address_of(table: Table, row: int) -> int:
    low, high = 0, len(table.addresses)
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if table.starts[middle] <= row else (low, middle)
    return table.addresses[low] + (row - table.starts[low]) * table.row_bytes


@inner()
def _copy(source: Any, out: Any, n: int) -> None:
    for j in range(n):
        out[j] = source[j]


@inner()
def widen(dtype: int, address: int, out: Any, n: int) -> None:
    """The row at ``address`` as float64."""
    if dtype == FLOAT64:
        _copy(pointer(address, np.float64), out, n)
    elif dtype == FLOAT32:
        _copy(pointer(address, np.float32), out, n)
    elif dtype == FLOAT16:
        # Numba has no float16. Its bits, moved into a float64's fields, are the value times 2^-1008.
        halves = pointer(address, np.uint16)
        for j in range(n):
            bits = np.int64(halves[j])
            size = bits & 0x7FFF
            value = np.int64((size << 42) + (1008 << 52)).view(np.float64) if size >> 10 else size * 2.0**-24
            out[j] = -value if bits >> 15 else value
    else:
        octets, sign = pointer(address, np.uint8), 128 * (dtype == INT8)
        for j in range(n):
            out[j] = np.int32((octets[j] ^ sign) - sign)


@kernel()
def _gather(table: Table, rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        widen(table.dtype, address_of(table, rows[i]), pointer(out[i].ctypes.data, np.float64), table.columns)


def gather(table: Table, rows: np.ndarray) -> np.ndarray:
    """The chosen rows as float64."""
    out = np.empty((len(rows), table.columns))
    _gather(table, frozen(np.ascontiguousarray(rows, np.int64)), out)
    return out


def scattered_positions(n_rows: int, size: int) -> np.ndarray:
    return np.arange(size) * 2654435761 % n_rows  # a prime stride, in step with no period
