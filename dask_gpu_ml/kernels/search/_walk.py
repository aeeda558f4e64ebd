"""Walks a tree for each query, nearest child first, and measures the rows that the query's limit lets in."""

from typing import NamedTuple

import numpy as np

from ..compile import inner, kernel
from ._fan import FAN, mark_boxes, mark_points, next_mark
from ._intrinsics import pointer
from ._keys import Queries, key
from ._metric import CHEBYSHEV, EUCLIDEAN, HAVERSINE, MINKOWSKI, Metric
from ._results import Sink, offer
from ._table import FLOAT64, doubles

_MARGIN = 1 + 1e-9  # far above any rounding, and too narrow to let many more rows in
_CHORD_ERROR = 1e-14
_UNDERFLOW = 1e-300
_LARGEST = float(np.finfo(np.float64).max)
_FIRST, _FLOOR = FAN, FAN + 1  # a level of the path holds a node's marks, its first child, and the least mark not taken


class Tree(NamedTuple):
    """The first three arrays have `FAN` spare places at the end of each row, since a node is read whole."""

    values: np.ndarray  # (columns, rows) as float64, in the order of the leaves
    points: np.ndarray  # the same, or for haversine their places on the unit sphere
    boxes: np.ndarray  # (2 d, nodes): lower bounds, then upper ones
    spans: np.ndarray  # (nodes, 3): first child, number of children, height. The root is last; a leaf has height 0
    rows: np.ndarray
    next_copy: np.ndarray  # as in `Table`

    def new_path(self) -> np.ndarray:
        return np.empty((self.spans[-1, 2] + 1, FAN + 8), np.int64)


@inner()
def _norm(metric: Metric) -> int:
    """The metric of the marks. No row is farther in it than in the one given."""
    if metric.kind < MINKOWSKI:
        return metric.kind
    return CHEBYSHEV if metric.p > 2 else EUCLIDEAN


@inner(forceinline=True)
def _last_mark(metric: Metric, limit: float) -> int:
    """No row whose key is at most ``limit`` has a larger mark, nor has a box around it."""
    reach = max(limit, 0.0) + _UNDERFLOW
    if metric.kind == HAVERSINE:
        reach = (2 * np.sqrt(reach) + _CHORD_ERROR) ** 2
    elif metric.kind == MINKOWSKI:
        reach = reach ** ((1 if metric.p > 2 else 2) / metric.p) + _UNDERFLOW
    return int(np.float64(min(reach * _MARGIN, _LARGEST)).view(np.int64)) | (FAN - 1)


@inner(forceinline=True)
def _measure_leaf(
    metric: Metric, tree: Tree, first: int, marks: int, queries: Queries, query: int, sink: Sink, last: int
) -> int:
    """Nearest first, so that few rows are taken only to be beaten. Returns the new last mark."""
    q, row, d = doubles(queries.rows[query]), queries.scratch.ctypes.data, len(tree.values)
    mark = next_mark(marks, 0)
    while mark <= last:
        slot, mark = first + (mark & (FAN - 1)), next_mark(marks, mark + 1)
        for j in range(d):
            pointer(row, np.float64)[j] = doubles(tree.values[j])[slot]
        offer(sink, query, key(metric, FLOAT64, row, q, d, 0.0, row), tree.rows[slot], tree.next_copy)
        last = _last_mark(metric, sink.keys[query, 0])
    return last


@kernel(_nrt=False)
def walk(metric: Metric, tree: Tree, queries: Queries, points: np.ndarray, sink: Sink, path: np.ndarray) -> None:
    """``points`` are the queries in the space of the tree's."""
    norm, d = _norm(metric), points.shape[1]
    for query in range(len(points)):
        point, last = points[query].ctypes.data, _last_mark(metric, sink.keys[query, 0])
        node, depth = len(tree.spans) - 1, -1
        while node >= 0:
            first, count, marks = tree.spans[node, 0], tree.spans[node, 1], path[depth + 1].ctypes.data
            if tree.spans[node, 2]:
                mark_boxes(norm, point, d, tree.boxes.ctypes.data + 8 * first, tree.boxes.strides[0], count, marks)
                depth += 1
                path[depth, _FIRST], path[depth, _FLOOR] = first, 0
            else:
                mark_points(norm, point, d, tree.points.ctypes.data + 8 * first, tree.points.strides[0], count, marks)
                last = _measure_leaf(metric, tree, first, marks, queries, query, sink, last)
            node = -1
            while node < 0 <= depth:
                mark = next_mark(path[depth].ctypes.data, path[depth, _FLOOR])
                if mark <= last:
                    node, path[depth, _FLOOR] = path[depth, _FIRST] + (mark & (FAN - 1)), mark + 1
                else:
                    depth -= 1
