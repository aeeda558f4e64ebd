"""Search in few dimensions. SciPy builds a k-d tree, whose levels are merged into wide nodes for `_walk`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

from ...device import Array
from ._copies import distinct_rows
from ._fan import FAN
from ._keys import Queries
from ._metric import HAVERSINE, Metric
from ._results import Sink
from ._searcher import CpuSearcher
from ._table import Table, frozen, gather, storable
from ._walk import Tree, walk

_CURVE_BITS = 16

_Span = tuple[int, int, int]  # as in `Tree.spans`


def _along_curve(points: np.ndarray) -> np.ndarray:
    """An order in which points that follow each other are near each other, so that they share cache lines."""
    if len(points) < 4096:
        return np.arange(len(points))
    points, d = points.astype(np.float64, copy=False), points.shape[1]
    bits = max(1, _CURVE_BITS // d)
    edges = np.sort(points[:: len(points) // 1024], axis=0)
    levels = np.arange(1 << bits)
    interleaved = sum((levels >> bit & 1) << (bit * d) for bit in range(bits))
    code = np.zeros(len(points), np.uint16)
    for j in range(min(d, _CURVE_BITS)):
        low, high = edges[10, j], edges[-10, j]
        level = np.clip((points[:, j] - low) / max(high - low, 1e-100) * len(levels), 0, len(levels) - 1)
        code |= (np.asarray(interleaved) << j).astype(np.uint16)[level.astype(np.intp)]
    return np.argsort(code, kind="stable")


def _widened(root: Any) -> tuple[np.ndarray, np.ndarray]:
    """The order of the points, and `Tree.spans`, for one of SciPy's nodes."""
    leaves: list[np.ndarray] = []
    spans: list[_Span] = []

    def parent(children: list[_Span]) -> _Span:
        if len(children) == 1:
            return children[0]
        spans.extend(children)
        return len(spans) - len(children), len(children), 1 + max(height for *_, height in children)

    def joined(a: list[_Span], b: list[_Span]) -> list[_Span]:
        return a + b if len(a) + len(b) <= FAN else [parent(a), parent(b)]

    def copies(start: int, count: int) -> list[_Span]:
        """SciPy leaves any number of equal points in one leaf."""
        half = count // 2
        return [(start, count, 0)] if count <= FAN else joined(copies(start, half), copies(start + half, count - half))

    def below(node: Any, start: int) -> list[_Span]:
        if node.split_dim >= 0:
            return joined(below(node.lesser, start), below(node.greater, start + node.lesser.children))
        leaves.append(node.indices)
        return copies(start, node.children)

    spans.append(parent(below(root, 0)))
    return np.concatenate(leaves), np.array(spans)


def _boxes(points: np.ndarray, spans: np.ndarray) -> np.ndarray:
    d = len(points)
    boxes = np.zeros((2 * d, len(spans) + FAN))
    for height in range(spans[-1, 2] + 1):
        nodes = np.flatnonzero(spans[:, 2] == height)
        nodes = nodes[np.argsort(spans[nodes, 0])]
        edges = np.cumsum(spans[nodes, :2], axis=1).ravel()
        for bound, half in ((np.minimum, slice(d)), (np.maximum, slice(d, None))):
            boxes[half, nodes] = bound.reduceat(boxes[half] if height else points, edges, axis=1)[:, ::2]
    return boxes


def _columns(rows: np.ndarray, order: np.ndarray) -> np.ndarray:
    columns = np.zeros((rows.shape[1], len(rows) + FAN))
    columns[:, : len(rows)] = rows.take(order, 0).T
    return columns


class TreeSearcher(CpuSearcher):
    largest_block = 1 << 11
    divisible = False

    def __init__(self, arrays: Sequence[np.ndarray], metric: Metric) -> None:
        self.arrays, self.metric, self.n_rows = storable(arrays), metric, sum(map(len, arrays))
        table = Table.of(self.arrays)
        rows, next_copy = distinct_rows(table)
        values = gather(table, rows)
        order = _along_curve(values)  # SciPy's passes then stay in the cache
        rows, values = rows[order], values.take(order, 0)
        points = self._points(values)
        order, spans = _widened(cKDTree(points, leafsize=FAN).tree)
        columns = _columns(values, order)
        places = columns if points is values else _columns(points, order)
        links = Table.of(self.arrays, next_copy).next_copy
        self.tree = Tree(columns, places, _boxes(places, spans), spans, rows[order], links)

    def _points(self, rows: np.ndarray) -> np.ndarray:
        if self.metric.kind != HAVERSINE:
            return rows
        north, east = rows.T
        return np.column_stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])

    def in_order(self, queries: Array, limits: np.ndarray) -> tuple[Array, np.ndarray, np.ndarray]:
        queries = queries.toarray() if hasattr(queries, "toarray") else queries
        order = _along_curve(queries)
        return queries.take(order, 0), limits[order], order

    def scan(self, block: Array, sink: Sink, share: int = 0, shares: int = 1) -> None:
        tree, queries = Tree._make(map(frozen, self.tree)), Queries.of(block)
        walk(self.metric, tree, queries, self._points(queries.rows), sink, tree.new_path())
