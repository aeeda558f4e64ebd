"""Bounded blocks of rows, and the few products that every linear model is built from.

A block stands for ``(X - shift) / unit`` in float64. `Block` is written against the array's namespace and serves
the GPU; `_FusedBlock` does the same on a CPU without the copy; `_SparseBlock` never fills in zeros.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ...device import Array, current_device, namespace, overlapped, scratch_bytes, to_device, to_host
from ..memory import aligned_zeros, scratch
from .compiled import dense

_CACHE_ITEMS = 1 << 19  # a block is read several times, so on a CPU it must stay in the last-level cache
_CACHE_ROWS = 1 << 13
_SPARSE_ITEMS = 1 << 21
_SPARSE_ROWS = 1 << 16
_BUFFER_ITEMS = 1 << 15
_FEW_OUTPUTS = 48  # beyond this, BLAS repays the copy that it needs
_DEVICE_ROWS = 1 << 20
_GRAM_DEPTH = 128  # rows whose products are summed in their own precision


class NotFinite(ValueError):
    """A kernel met NaN or infinity, in its input or through overflow."""


class Scaling(NamedTuple):
    shift: np.ndarray
    unit: np.ndarray

    @classmethod
    def none(cls, width: int) -> "Scaling":
        return cls(np.zeros(width), np.ones(width))

    def __call__(self, columns: slice) -> "Scaling":
        return Scaling(self.shift[columns], self.unit[columns])


def cut(rows: Any, start: int, stop: int) -> Any:
    """Some of a part's rows, without a copy."""
    X = rows.X
    if start == 0 and stop >= X.shape[0]:
        return rows
    if scipy.sparse.issparse(X):
        ends = X.indptr[start : stop + 1]
        # Slicing would copy the entries, and so would the constructor.
        piece = scipy.sparse.csr_array((len(ends) - 1, X.shape[1]), dtype=X.dtype)
        piece.data, piece.indices, piece.indptr = (
            X.data[ends[0] : ends[-1]],
            X.indices[ends[0] : ends[-1]],
            ends - ends[0],
        )
    else:
        piece = X[start:stop]
    return rows._replace(
        X=piece,
        y=None if rows.y is None else rows.y[start:stop],
        weight=None if rows.weight is None else rows.weight[start:stop],
        start=None if rows.start is None else rows.start + start,
    )


def pieces(parts: Iterable[Any], outputs: int = 1, read_once: bool = False) -> Iterator[Any]:
    """The rows of ``parts`` in bounded pieces, with X, y and weights where this task computes.

    ``outputs`` is how many values per row the caller will hold. Sparse rows stay on the host: sending them
    to a GPU takes longer than multiplying them.
    """
    on_gpu = current_device() == "cuda"
    for rows in parts:
        n, width = rows.X.shape
        sparse = scipy.sparse.issparse(rows.X)
        if sparse:
            step = min(_SPARSE_ITEMS // (rows.X.nnz // max(n, 1) + outputs), _SPARSE_ROWS)
        elif on_gpu:
            step = min(scratch_bytes() // (24 if read_once else 64) // (width + outputs), _DEVICE_ROWS)
        else:
            # Several outputs make a block take long enough to hide reading it again.
            longer = 4 if read_once else 2 if outputs > 1 else 1
            step = min(_CACHE_ITEMS * longer // (width + outputs), _CACHE_ROWS * longer // outputs)
        cuts = (cut(rows, start, start + max(step, 1)) for start in range(0, n, max(step, 1)))
        send = functools.partial(_moved, to_device if on_gpu and not sparse else to_host)
        yield from (overlapped if on_gpu and isinstance(rows.X, np.ndarray) else map)(send, cuts)


def _moved(move: Callable[[Array], Array], piece: Any) -> Any:
    X, y, weight = (None if array is None else move(array) for array in (piece.X, piece.y, piece.weight))
    return piece._replace(X=X, y=y, weight=weight)


def as_columns(y: Array) -> Array:
    return y[:, None] if y.ndim == 1 else y


def block_of(X: Any, scaling: Scaling) -> "Block":
    if scipy.sparse.issparse(X):
        return _SparseBlock(X, scaling)
    return _FusedBlock(X, scaling) if isinstance(X, np.ndarray) else Block(X, scaling)


class Block:
    """Coefficients come from the host. Everything else, results included, is in the namespace ``xp``."""

    def __init__(self, X: Any, scaling: Scaling) -> None:
        self.X, self.scaling, self.xp = X, scaling, namespace(X)

    @functools.cached_property
    def shifted(self) -> Any:
        return self.X - self.xp.asarray(self.scaling.shift)

    @functools.cached_property
    def values(self) -> Any:
        return self.shifted / self.xp.asarray(self.scaling.unit)

    def take(self, rows: Array) -> "Block":
        return type(self)(self.X[rows], self.scaling)

    def repeated(self, factors: Array) -> "Block":
        """``[X, 1]`` times each column of ``factors``, side by side."""
        table = self.xp.concatenate([self.values, self.xp.ones((len(factors), 1))], axis=1)
        wide = (factors[:, :, None] * table[:, None, :]).reshape(len(factors), -1)
        return type(self)(wide, Scaling.none(wide.shape[1]))

    def times(self, coef: np.ndarray) -> Array:
        """(columns, k) to (rows, k)."""
        return self.shifted @ self.xp.asarray(coef / self.scaling.unit[:, None])

    def transposed_times(self, weight: Array) -> Array:
        """(rows, k) to (columns, k)."""
        return self.shifted.T @ weight / self.xp.asarray(self.scaling.unit[:, None])

    def times_and_squares(self, coef: np.ndarray) -> tuple[Array, Array]:
        """`times`, and each row's sum of squares."""
        return self.times(coef), (self.values * self.values).sum(axis=1)

    def column_sums(self, weight: Array) -> tuple[Array, Array]:
        """The weighted sums of the values and of their squares: (rows, k) to (columns, k) twice."""
        return self.values.T @ weight, (self.values * self.values).T @ weight

    def add_to(self, gram: "Gram", weight: Array | None, y: "Block | None") -> None:
        xp, width = self.xp, self.X.shape[1]
        table = xp.empty((len(self.X), gram.size), order="F" if self.X.strides[0] < self.X.strides[1] else "C")
        xp.subtract(self.X, xp.asarray(self.scaling.shift), out=table[:, :width])
        if (self.scaling.unit != 1).any():
            table[:, :width] /= xp.asarray(self.scaling.unit)
        if y is not None:
            table[:, width:-1] = y.values
        table[:, -1] = 1
        if weight is not None:
            table *= xp.sqrt(weight)[:, None]
        gram.total(xp)[: gram.size, : gram.size] += table.T @ table


def _flat(X: np.ndarray) -> tuple[np.ndarray, int, int]:
    # An array that came through a socket is rarely aligned. The kernels' loads do not need it to be.
    if X.dtype not in (np.float32, np.float64):
        X = X.astype(np.float64)
    n, width = X.shape
    row_stride, column_stride = (stride // X.itemsize for stride in X.strides)
    if X.flags.c_contiguous or not (min(row_stride, column_stride) == 1 and width > 1):
        values = np.ascontiguousarray(X).reshape(-1)
        values.flags.writeable = False  # one compiled version for both kinds
        return values, width, 1
    span = (n - 1) * row_stride + (width - 1) * column_stride + 1
    return np.lib.stride_tricks.as_strided(X, (span,), (X.itemsize,), writeable=False), row_stride, column_stride


def _own(array: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
    """Contiguous and writable, whatever it was after a transfer, so that Numba sees one type."""
    return np.array(array, dtype, order="C")


def _whole_lines(count: int) -> int:
    """Rounded up to cache lines of float64, which no tile's rows or vectors overhang."""
    return -(-count // 8) * 8


def _padded(matrix: np.ndarray) -> np.ndarray:
    padded = aligned_zeros((len(matrix), _whole_lines(matrix.shape[1])), np.float64)
    padded[:, : matrix.shape[1]] = matrix
    return padded


class _FusedBlock(Block):
    @functools.cached_property
    def _flat(self) -> tuple[np.ndarray, int, int]:
        return _flat(self.X)

    def _factors(self, dtype: Any = np.float64) -> tuple[np.ndarray, np.ndarray]:
        return _own(self.scaling.shift, dtype), _own(1 / self.scaling.unit, dtype)

    def _times(self, coef: np.ndarray, squared_rows: int) -> tuple[Array, Array]:
        out, squares, (shift, factor) = np.zeros(len(self.X)), np.zeros(squared_rows), self._factors()
        dense.times(self._flat, shift, coef[:, 0] * factor, out, factor, squares)
        return out[:, None], squares

    def _buffer(self) -> np.ndarray:
        width = self.X.shape[1]
        rows = max(8, min(_GRAM_DEPTH, _BUFFER_ITEMS // width // 8 * 8))
        return scratch("block", (rows, _whole_lines(width)), np.float64)

    def times(self, coef: np.ndarray) -> Array:
        n, k = len(self.X), coef.shape[1]
        if k == 1:
            return self._times(coef, 0)[0]
        if k > _FEW_OUTPUTS:
            return super().times(coef)
        coef = _padded(coef)
        out = np.zeros((_whole_lines(n), coef.shape[1]))
        dense.times_many(self._flat, n, self._factors(), coef, self._buffer(), out)
        # Column-major, because NumPy is slow to reduce over a short last axis.
        return np.asfortranarray(out[:n, :k])

    def times_and_squares(self, coef: np.ndarray) -> tuple[Array, Array]:
        found, squares = self._times(coef, len(self.X))
        return self.times(coef) if coef.shape[1] > 1 else found, squares

    def transposed_times(self, weight: Array) -> Array:
        (n, width), k = self.X.shape, weight.shape[1]
        if k > _FEW_OUTPUTS:
            return super().transposed_times(weight)
        out = np.zeros((_whole_lines(k) if k > 1 else 1, _whole_lines(width)))
        if k == 1:
            dense.transposed_times(self._flat, _own(self.scaling.shift), _own(weight[:, 0]), out[0])
            out[0, :width] /= self.scaling.unit
        else:
            dense.transposed_times_many(self._flat, n, self._factors(), _padded(weight), self._buffer(), out)
        return out[:k, :width].T

    def column_sums(self, weight: Array) -> tuple[Array, Array]:
        if weight.shape[1] > 1:
            return super().column_sums(weight)
        sums, squares = np.zeros((2, self.X.shape[1]))
        dense.column_sums(self._flat, *self._factors(), _own(weight[:, 0]), sums, squares)
        return sums[:, None], squares[:, None]

    def add_to(self, gram: "Gram", weight: Array | None, y: "Block | None") -> None:
        kind = gram.precision
        y = y or Block(np.empty((len(self.X), 0), kind), Scaling.none(0))
        # y is narrow, so giving it the type of the products costs little and spares compiled versions.
        targets = _FusedBlock(y.X, y.scaling)
        if y.X.dtype != kind:
            targets = _FusedBlock(y.values.astype(kind), Scaling.none(y.X.shape[1]))
        root = np.empty(0, kind) if weight is None else np.sqrt(weight).astype(kind, copy=False)
        scalings = self._factors(np.promote_types(kind, self._flat[0].dtype)), targets._factors(kind)
        dense.add_gram(self._flat, targets._flat, len(self.X), *scalings, root, gram.buffer, gram.total(np))


def _with_entries(X: Any, entries: np.ndarray) -> Any:
    return scipy.sparse.csr_array((entries, X.indices, X.indptr), X.shape)


class _SparseBlock(Block):
    """Only nearly full columns may have a shift; see `Moments.scaling`."""

    @functools.cached_property
    def shifted(self) -> Any:
        X = self.X if isinstance(self.X, scipy.sparse.sparray) else scipy.sparse.csr_array(self.X)
        X = X.astype(np.float64, copy=False)
        if not self.scaling.shift.any():
            return X
        ones = scipy.sparse.csr_array(np.ones((X.shape[0], 1)))
        return X - ones @ scipy.sparse.csr_array(self.scaling.shift[None, :])

    @functools.cached_property
    def values(self) -> Any:
        X = self.shifted
        if not X.has_canonical_format:  # entries that share a place must be summed before they are squared
            X = X.copy()
            X.sum_duplicates()
        if (self.scaling.unit == 1).all():
            return X
        return _with_entries(X, X.data / self.scaling.unit[X.indices])

    def column_sums(self, weight: Array) -> tuple[Array, Array]:
        X = self.values
        return X.T @ weight, _with_entries(X, X.data * X.data).T @ weight

    def times_and_squares(self, coef: np.ndarray) -> tuple[Array, Array]:
        X = self.values
        return X @ coef, _with_entries(X, X.data * X.data) @ np.ones(X.shape[1])

    def repeated(self, factors: Array) -> "Block":
        table = scipy.sparse.hstack([self.values, np.ones((len(factors), 1))], format="csr")
        wide = scipy.sparse.hstack([table.multiply(column[:, None]) for column in factors.T], format="csr")
        return _SparseBlock(wide, Scaling.none(wide.shape[1]))

    def add_to(self, gram: "Gram", weight: Array | None, y: "Block | None") -> None:
        X, total = self.values, gram.total(np)
        n, width = X.shape
        rest = np.concatenate([*([] if y is None else [y.values]), np.ones((n, 1))], axis=1)
        weighted = X if weight is None else scipy.sparse.diags_array(weight) @ X
        product = (X.T.tocsr() @ weighted).tocoo()
        total[product.row, product.col] += product.data
        total[width : gram.size, :width] += (weighted.T @ rest).T
        total[width : gram.size, width : gram.size] += rest.T @ (rest if weight is None else rest * weight[:, None])


class Gram:
    """Sums the weighted Gram matrices of ``[X, y, 1]`` over blocks, in float64.

    ``precision`` is that of the products on a CPU. A GPU always multiplies in float64, since its float32
    products may be rounded to TF32.
    """

    def __init__(self, size: int, precision: Any = np.float64) -> None:
        self.size, self.precision = size, np.dtype(precision)
        line = 64 // self.precision.itemsize
        self._stride = (-(-size // line) | 1) * line  # an odd number of cache lines spreads a column over the cache
        self._totals: dict[Any, Array] = {}

    @functools.cached_property
    def buffer(self) -> np.ndarray:
        return aligned_zeros((_GRAM_DEPTH, self._stride), self.precision)

    def total(self, xp: Any) -> Array:
        if xp not in self._totals:
            shape = self._stride, self._stride
            self._totals[xp] = aligned_zeros(shape, np.float64) if xp is np else xp.zeros(shape)
        return self._totals[xp]

    def result(self) -> np.ndarray:
        """The sum, on the host."""
        total = functools.reduce(np.add, map(to_host, self._totals.values())) if self._totals else self.total(np)
        dense.mirror(total)
        return total[: self.size, : self.size]
