"""Sizes the blocks of queries. Each reads the whole index, and costs a task on every worker that holds some."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dask.task_spec import List

from ..data import Rows, Shards, concatenate, recut
from ..kernels.search import TREE_COLUMNS, Metric
from ..locality import Parts, Step, setting
from ._segments import require_searchable

_BLOCK = 2048  # queries
_BLOCK_MICROSECONDS = 100_000
_JOINED_VALUES = 1 << 17  # few, since joining moves them once more
_JOINED_NEIGHBOURS = 1 << 19
_SMALLEST_BLOCK = 512  # of queries in memory, where a few blocks keep the workers busy while they arrive
_MOST_PROGRESS_BLOCKS = 100
_MANY_PARTS = 4
_UNCOUNTED_PART = 10_000  # rows; a low guess


def in_blocks(queries: Shards) -> Shards:
    """For queries in memory, which come in a part per worker."""
    if setting("progress") and len(queries) > _BLOCK:
        blocks = min(len(queries) // _BLOCK, _MOST_PROGRESS_BLOCKS)
    else:
        blocks = max(1, min(queries.n_shards, len(queries) // _SMALLEST_BLOCK))
    return queries if blocks == queries.n_shards else queries.repartition(blocks)


def likely_count(queries: Shards) -> int:
    """Without computing them. Data is seldom cut into many parts unless it is large."""
    if queries.known_lengths is not None:
        return len(queries)
    return _UNCOUNTED_PART * queries.n_shards if queries.n_shards >= _MANY_PARTS else 0


def block_size(n_rows: int, n_features: int, k: int) -> int:
    """Enough queries to dwarf the cost of their tasks. With no ``k``, nothing bounds the size of their results."""
    microseconds = 2 ** (n_features / 2 - 1) if n_features <= TREE_COLUMNS else 5 + n_rows * n_features / 200_000
    fitting = min(_JOINED_VALUES // n_features, _JOINED_NEIGHBOURS // k) if k else 0
    return max(_BLOCK, min(int(_BLOCK_MICROSECONDS / microseconds), fitting))


def batched(step: Step, lengths: Sequence[int] | None, block: int, metric: Metric) -> Step:
    """``step`` for parts of these lengths, if they are known, joined up to a ``block``. Results keep their lengths."""
    firsts, size = [], block + 1
    for i, n in enumerate(lengths or ()):
        if size + n > block:
            firsts.append(i)
            size = 0
        size += n
    if lengths is None or len(firsts) == len(lengths):
        return step
    groups = tuple(itertools.starmap(slice, itertools.pairwise([*firsts, len(lengths)])))
    return _Batched(step, tuple(lengths), groups, metric)


@dataclass(frozen=True)
class _Batched:
    step: Step
    lengths: tuple[int, ...]
    groups: tuple[slice, ...]
    metric: Metric

    @property
    def name(self) -> str:
        return self.step.name

    def eagerly(self, parts: Parts) -> Parts | None:
        results = self.step.eagerly(self._joined(parts))
        return None if results is None else self._split(results)

    def plan(self, parts: Parts) -> Callable[[Parts], Parts]:
        return functools.partial(self._around, self.step.plan(parts))

    def _around(self, plan: Callable[[Parts], Parts], parts: Parts) -> Parts:
        return self._split(plan(self._joined(parts)))

    def _joined(self, parts: Parts) -> Parts:
        lists = Parts.drawing_on((List(*parts.nodes[group]) for group in self.groups), parts)
        return lists.map("join-queries", functools.partial(_join, self.metric))

    def _split(self, results: Parts) -> Parts:
        return recut(results, [sum(self.lengths[group]) for group in self.groups], self.lengths)


def _join(metric: Metric, parts: list[Rows]) -> Rows:
    for rows in parts:  # while an error can still name the partition
        require_searchable(rows, metric)
    return parts[0]._replace(X=concatenate([rows.X for rows in parts]), y=None)
