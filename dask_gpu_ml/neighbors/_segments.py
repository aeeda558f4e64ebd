"""A segment is the piece of an index that one worker holds: a run of parts, made searchable."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from dask.sizeof import sizeof

from ..data import Rows, is_sparse, require_finite
from ..device import Array, alongside, namespace, split_range, thread_map, to_host
from ..kernels.search import NO_ROW, Metric, Searcher, build_searcher, renumber
from ._checksums import checksum

_LARGEST_VALUE = 1e150  # sums of squares must stay finite
_LARGEST_ANGLES = np.array([np.pi / 2, 2 * np.pi]) + 1e-6  # float32 rounds them up
_CHECK_ITEMS = 1 << 17


class Recipe(NamedTuple):
    metric: Metric
    trees: bool
    classify: bool


def require_searchable(rows: Rows, metric: Metric) -> None:
    _require_bounded(rows)
    if metric.takes_angles:
        angles = to_host(rows.X.toarray() if is_sparse(rows.X) else rows.X).astype(np.float64)
        if (beyond := np.flatnonzero((abs(angles) > _LARGEST_ANGLES).any(axis=1))).size:
            raise ValueError(
                "The haversine metric needs latitude (within ±π/2) and longitude (within ±2π) in radians, but row "
                f"{beyond[0]} of partition {rows.partition} is {angles[beyond[0]].tolist()}. Use numpy.radians."
            )


def _require_bounded(rows: Rows) -> None:
    if rows.X.dtype.kind != "f":
        return
    values = rows.X.data if is_sparse(rows.X) else rows.X
    if not values.size:
        return

    def largest(block: slice) -> float:
        return float(np.maximum(-float(values[block].min()), float(values[block].max())))

    pieces = 1 + values.size // _CHECK_ITEMS if isinstance(values, np.ndarray) and values.flags.c_contiguous else 1
    found = np.max(thread_map(largest, split_range(len(values), pieces=pieces)))
    if not found <= _LARGEST_VALUE:
        require_finite(rows, ["X"])
        raise ValueError(
            f"Values of X must be at most {_LARGEST_VALUE:g} in magnitude, but partition {rows.partition} "
            f"holds {found:g}. Scale the data down."
        )


@dataclass(frozen=True)
class Segment:
    searcher: Searcher | None  # None if there are no rows
    parts: tuple[Rows, ...]  # each ``start`` is a position in the whole index
    targets: Array | None  # (rows, outputs): values, or positions in ``classes``
    classes: tuple[np.ndarray, ...]  # this segment's own, per output
    labels: tuple[Any, ...] = ()  # each part's pandas index, for a Dask frame
    checksums: tuple[int, ...] = ()  # of each part, where Dask may have to compute it again

    def positions(self, rows: Array) -> Array:
        """The searcher's row numbers as positions in the whole index. `NO_ROW` stays. Uses ``rows`` up."""
        firsts = np.cumsum([0, *(part.X.shape[0] for part in self.parts)])
        shifts = np.array([part.start for part in self.parts]) - firsts[:-1]
        return renumber(rows, firsts[1:], np.append(shifts, 0)) if shifts.any() else rows

    def targets_of(self, rows: Array, classes: Sequence[np.ndarray]) -> Array:
        """The targets of the searcher's rows; for a classifier, as positions in the model's ``classes``."""
        assert self.targets is not None
        xp = namespace(self.targets)
        found = self.targets[alongside(namespace(rows).where(rows == NO_ROW, 0, rows), self.targets)]
        for output, (own, all_classes) in enumerate(zip(self.classes, classes, strict=True)):
            found[..., output] = xp.asarray(np.searchsorted(all_classes, own))[found[..., output]]
        return alongside(found, rows)

    @property
    def __cuda_array_interface__(self) -> Any:
        """Its presence is how dask-cuda knows what to spill."""
        return self.searcher.__cuda_array_interface__  # type: ignore[union-attr]

    def __sizeof__(self) -> int:
        searcher = self.searcher.__sizeof__() if self.searcher else 0
        return searcher + sizeof(self.targets) + sum(map(sizeof, [*self.labels, *(p.y for p in self.parts)]))


def build_segment(recipe: Recipe, first: int, checked: bool, run: Sequence[tuple[Rows, Any]]) -> Segment:
    """``first`` is the number of rows that the index held before this data. The run pairs rows with labels or None."""
    given, labels = zip(*run, strict=True)
    parts = [rows._replace(start=first + (rows.start or 0)) for rows in given]
    if not checked:
        return replace(_searchable(recipe, parts), labels=labels)
    # Checksums need rows in C order, and so do searchers: one copy serves both.
    parts = [p._replace(X=np.ascontiguousarray(p.X)) if isinstance(p.X, np.ndarray) else p for p in parts]
    checksums = thread_map(lambda i: checksum(parts[i].X, parts[i].y, labels[i]), range(len(parts)))
    return replace(_searchable(recipe, parts), labels=labels, checksums=tuple(checksums))


def merged(recipe: Recipe, segments: Sequence[Segment]) -> Segment:
    """In the order of the whole index, since a searcher gives a tie to its own lower row."""
    parts = (rows for segment in segments for rows in segment.parts)
    return _searchable(recipe, sorted(parts, key=lambda rows: rows.start or 0))


def _searchable(recipe: Recipe, parts: list[Rows]) -> Segment:
    for rows in parts:
        require_searchable(rows, recipe.metric)
        require_finite(rows, ["y"])
    filled = [rows for rows in parts if rows.X.shape[0]]
    if not filled:
        return Segment(None, tuple(parts), None, ())
    searcher = build_searcher([rows.X for rows in filled], recipe.metric, recipe.trees)
    # Where the searcher had to convert the arrays, only its own are kept.
    kept = iter(searcher.arrays)
    parts = [rows._replace(X=next(kept)) if rows.X.shape[0] else rows for rows in parts]
    if filled[0].y is None:
        return Segment(searcher, tuple(parts), None, ())
    y = np.concatenate([to_host(rows.y).reshape(rows.X.shape[0], -1) for rows in filled])
    classes: tuple[np.ndarray, ...] = ()
    if recipe.classify:
        classes, codes = zip(*map(_encode, y.T), strict=True)
        y = np.column_stack(codes)
    return Segment(searcher, tuple(parts), namespace(searcher.arrays[0]).asarray(y), classes)


def _encode(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    import pandas as pd

    if labels.dtype.kind == "f" and (fractions := labels[labels != np.round(labels)]).size:
        raise ValueError(
            f"Unknown label type: continuous. A classifier needs classes, but y holds {fractions[0]}. "
            "Use KNeighborsRegressor, or round the values."
        )
    codes, found = pd.factorize(labels)  # hashing: sorting a million strings is slow
    try:
        classes, rank = np.unique(np.asarray(found, labels.dtype), return_inverse=True)
    except TypeError as error:
        raise ValueError(f"Unknown label type: the labels in y must be all text or all numbers ({error}).") from None
    return classes, rank.astype(np.int32)[codes]


class Summary(NamedTuple):
    """What the client keeps of a segment."""

    classes: tuple[np.ndarray, ...]
    lengths: tuple[int, ...]
    checksums: tuple[int, ...]


def summary_of(segment: Segment) -> Summary:
    return Summary(segment.classes, tuple(part.X.shape[0] for part in segment.parts), segment.checksums)


def changed(partition: int) -> RuntimeError:
    return RuntimeError(
        f"Partition {partition} of the fitted data was lost with its worker, and came back different when it was "
        "computed again: its source is random, or has changed. Fit again. To outlive a worker, seed the source or "
        "fit on a saved copy."
    )


def verified(segment: Segment, checksums: tuple[int, ...]) -> Segment:
    """The segment, if it still holds the rows that were fitted."""
    if segment.checksums != checksums:
        pairs = zip(segment.parts, segment.checksums, checksums, strict=True)
        raise changed(next(rows.partition for rows, found, fitted in pairs if found != fitted))
    return segment


def labels_of(segment: Segment, position: int) -> Any:
    return segment.labels[position]


def part_of(segment: Segment, position: int, start: int, stop: int) -> Rows:
    """Rows ``start:stop`` of one fitted part."""
    rows = segment.parts[position]
    y = None if rows.y is None else rows.y[start:stop]
    return rows._replace(X=rows.X[start:stop], y=y, start=(rows.start or 0) + start)
