"""The two searches as the locality layer runs them: scan a run of segments, combine, finish."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.utils import format_bytes

from ..data import Rows
from ..device import Array, alongside, free_memory, namespace, to_host
from ..kernels.search import Metric, merge_nearest, sort_within
from ._segments import Segment, require_searchable

_BYTES_PER_NEIGHBOUR = 48  # a key and a row, as found, merged and returned
_SAMPLE_QUERIES = 32


def require_room(neighbours: float, remedy: str) -> None:
    needed = int(neighbours * _BYTES_PER_NEIGHBOUR)
    if needed > 1 << 26 and needed > free_memory():
        raise MemoryError(
            f"A result of about {neighbours:,.0f} neighbours needs {format_bytes(needed)}, but only "
            f"{format_bytes(free_memory())} is free. {remedy}, or pass the queries as a Dask collection "
            "with smaller partitions and keep the result on the cluster."
        )


class Nearest(NamedTuple):
    """Each query's best rows so far, sorted."""

    keys: Array  # in the finished result, distances
    rows: Array
    targets: Array | None  # (queries, k, outputs)


def _merged(k: int, a: Nearest, b: Nearest) -> Nearest:
    keys, rows, picks = merge_nearest(a.keys, a.rows, b.keys, b.rows, k)
    if a.targets is None:
        return Nearest(keys, rows, None)
    xp = namespace(keys)
    both = xp.concatenate([alongside(a.targets, keys), alongside(b.targets, keys)], axis=1)
    return Nearest(keys, rows, both[xp.arange(len(keys))[:, None], picks])


def _own_rows(queries: Rows, like: Array) -> Array:
    return namespace(like).arange(queries.X.shape[0]) + queries.start


@dataclass(frozen=True)
class NearestSearch:
    """``result`` turns the finished `Nearest` into what the caller wants."""

    k: int
    metric: Metric
    result: Callable[[Nearest], Any]
    own: str | None = None  # for the fitted rows as queries: "omit" each from its own list, or put it "first"
    targets: bool = False
    classes: Sequence[np.ndarray] = ()

    @property
    def _wanted(self) -> int:
        return self.k + (self.own == "omit")

    def scan(self, segments: Sequence[Segment], queries: Rows) -> Nearest | None:
        require_searchable(queries, self.metric)
        require_room(queries.X.shape[0] * self._wanted, "Ask for fewer neighbours")
        best, limits = None, np.full(queries.X.shape[0], np.inf)
        for segment in segments:
            if segment.searcher is None:
                continue
            keys, rows = segment.searcher.nearest(queries.X, min(self._wanted, segment.searcher.n_rows), limits)
            targets = segment.targets_of(rows, self.classes) if self.targets else None
            best = self.combine([best, Nearest(keys, segment.positions(rows), targets)])
            if best is not None and best.keys.shape[1] == self._wanted:
                limits = best.keys[:, -1]
        return best

    @property
    def small_scan(self) -> Callable[[Sequence[Segment], Rows], Nearest | None] | None:
        """See `Against`. Targets stay on the workers."""
        return None if self.targets else self._scan_to_host

    def _scan_to_host(self, segments: Sequence[Segment], queries: Rows) -> Nearest | None:
        best = self.scan(segments, queries)
        return best and Nearest._make(map(to_host, best))

    def combine(self, results: list[Nearest | None]) -> Nearest | None:
        found = [result for result in results if result is not None]
        return functools.reduce(functools.partial(_merged, self._wanted), found) if found else None

    def finish(self, best: Nearest, queries: Rows) -> Any:
        if self.own:
            best = self._place_own_row(best, queries)
        keys, rows, targets = (None if array is None else alongside(array, queries.X) for array in best)
        return self.result(Nearest(self.metric.distances(keys), rows, targets))

    def _place_own_row(self, best: Nearest, queries: Rows) -> Nearest:
        """By identity: among many copies a row may be anywhere in its own list, or beyond its end."""
        xp, (m, width) = namespace(best.rows), best.rows.shape
        own = _own_rows(queries, best.rows)
        is_own = best.rows == own[:, None]
        place = xp.where(is_own.any(axis=1), is_own.argmax(axis=1), width - 1)[:, None]
        others = xp.arange(width - 1) + (xp.arange(width - 1) >= place)
        columns = others if self.own == "omit" else xp.concatenate([place, others], axis=1)
        keys, rows, targets = (None if a is None else alongside(a, own)[xp.arange(m)[:, None], columns] for a in best)
        if self.own == "first":
            keys[:, 0], rows[:, 0] = self.metric.own_key, own  # type: ignore[index]
        return Nearest(keys, rows, targets)


class Within(NamedTuple):
    """The finished result of a radius search: query i has ``distances[starts[i] : starts[i + 1]]``, sorted."""

    starts: Array
    distances: Array
    rows: Array


@dataclass(frozen=True)
class RadiusSearch:
    radius: float
    metric: Metric
    result: Callable[[Within], Any]
    omit_own: bool = False
    small_scan = None  # few queries may find any number of rows

    def scan(self, segments: Sequence[Segment], queries: Rows) -> tuple[Array, ...] | None:
        require_searchable(queries, self.metric)
        m = queries.X.shape[0]
        limits = np.full(m, self.metric.key_covering(self.radius))
        searchers = [(segment, segment.searcher) for segment in segments if segment.searcher]
        most = m * sum(searcher.n_rows for _, searcher in searchers)
        if m > _SAMPLE_QUERIES and most * _BYTES_PER_NEIGHBOUR > 1 << 30:
            few = slice(None, None, -(-m // _SAMPLE_QUERIES))
            found = sum(len(searcher.within(queries.X[few], limits[few])[0]) for _, searcher in searchers)
            require_room(found * m / len(limits[few]), "Use a smaller radius")
        results = ((segment, searcher.within(queries.X, limits)) for segment, searcher in searchers)
        return self.combine([(which, keys, segment.positions(rows)) for segment, (which, keys, rows) in results])

    def combine(self, results: list[tuple[Array, ...] | None]) -> tuple[Array, ...] | None:
        found = [result for result in results if result is not None]
        if len(found) < 2:
            return found[0] if found else None
        require_room(sum(len(result[0]) for result in found), "Use a smaller radius")
        like = found[0][0]
        return tuple(
            namespace(like).concatenate([alongside(a, like) for a in each]) for each in zip(*found, strict=True)
        )

    def finish(self, found: tuple[Array, ...], queries: Rows) -> Any:
        which, keys, rows = (alongside(array, queries.X) for array in found)
        keep = self.metric.distances(keys) <= self.radius
        if self.omit_own:
            keep &= rows != which + queries.start
        if not bool(keep.all()):
            which, keys, rows = which[keep], keys[keep], rows[keep]
        starts, keys, rows = sort_within(which, keys, rows, queries.X.shape[0])
        return self.result(Within(starts, self.metric.distances(keys), rows))
