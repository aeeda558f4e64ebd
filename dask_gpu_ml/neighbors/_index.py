"""The client's record of an index: where its segments are, and which rows they hold."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from distributed import Client

from ..data import Dataset, Form, Output, Rows, Shards
from ..device import to_host
from ..kernels.search import TREE_COLUMNS
from ..locality import Copying, DataLostError, Parts, Step, current_client, map_runs, recovering
from ._batching import batched
from ._segments import Recipe, build_segment, changed, labels_of, merged, part_of, summary_of, verified

_QUERY_BLOCK = 1 << 14  # rows of in-memory data that go round the workers together, when it is its own query
_WORTH_COPIES = 4096  # queries
_TREE_ROWS_COPIED = 16  # between two workers, in the time of a query
_QUERIES_PER_TREE_ROW = 3  # that take as long as sending it and building it into a tree
_MOSTLY_SCAN = 1 << 26  # values in an index


class _Held(NamedTuple):
    client: Client | None
    segments: Parts
    places: tuple[tuple[int, int, int], ...]  # for each fitted part: segment, position in it, rows
    classes: list[tuple[np.ndarray, ...]]  # each segment's


class _Batch:
    """The rows of one call to ``fit`` or ``partial_fit``.

    In-memory input is kept, as scikit-learn keeps it, so its segments can be built again on any cluster or none.
    """

    def __init__(self, recipe: Recipe, first: int, form: Form, inputs: tuple[Any, Any] | None) -> None:
        self.recipe, self.first, self.form, self._inputs = recipe, first, form, inputs
        self._held: _Held | None = None

    def build(self, data: Dataset) -> _Held:
        data.hold()
        lengths = data.shards.lengths
        data.require_rows(sum(lengths))
        client = current_client(data.shards.parts, here=True)
        checked = client is not None and self._inputs is None
        labels = data.shards.parts.view(_labels if self.form.kind == "frame" else _nothing)
        build = functools.partial(build_segment, self.recipe, self.first, checked)
        summary = summary_of if checked or self.recipe.classify else None
        segments, runs, summaries = map_runs(data.parts.zip(labels), "build-index", build, summary)
        if checked:
            for run, found in zip(runs, summaries, strict=True):
                if differing := [part for part, n in zip(run, found.lengths, strict=True) if n != lengths[part]]:
                    raise changed(differing[0])
            segments = segments.view(verified, [found.checksums for found in summaries])
        places = {part: (s, i, lengths[part]) for s, run in enumerate(runs) for i, part in enumerate(run)}
        classes = [found.classes for found in summaries]
        self._held = _Held(client, segments, tuple(places[part] for part in range(len(lengths))), classes)
        return self._held

    @recovering
    def held(self) -> _Held:
        held = self._held
        closed = held is not None and held.client is not None and held.client.status != "running"
        lost = held is None or closed or any(future.cancelled() for future in held.segments.futures.values())
        if held and not lost and (held.client or current_client() is None):
            return held
        if self._inputs is None and not lost:  # fitted before there was a cluster
            self._inputs = self._collect()
        if self._inputs is None:
            cause = "its cluster was closed" if closed else "they were scattered, and a worker that held them was lost"
            raise DataLostError(
                f"The rows that this model was fitted on are gone: {cause}. "
                "Fit it again. To outlive a cluster, a model must be saved or pickled first."
            )
        return self.build(Dataset(*self._inputs, labels=self.recipe.classify))

    def rows(self, held: _Held, block: int | None = None) -> Parts:
        """The fitted parts as `Rows`, cut to at most ``block`` rows. Each is taken out where its segment lies."""
        cuts = [
            (segment, position, start, start + (block or n))
            for segment, position, n in held.places
            for start in range(0, max(n, 1), block or max(n, 1))
        ]
        segments, *arguments = zip(*cuts, strict=True)
        return _taken_out(held, "fitted-rows", held.segments.select(segments).view(part_of, *arguments))

    def labels(self, held: _Held) -> Parts:
        """Each fitted part's pandas index, for a Dask frame."""
        segments, positions, _ = zip(*held.places, strict=True)
        return _taken_out(held, "fitted-labels", held.segments.select(segments).view(labels_of, positions))

    def _collect(self) -> tuple[Any, Any]:
        held = self._held if self._held and self._held.client is None else self.held()
        return Shards(self.rows(held).view(_on_host)).collect()

    def __reduce__(self) -> tuple[Any, ...]:
        inputs = self._collect() if self._inputs is None else self._inputs
        return _Batch, (self.recipe, self.first, Form("memory"), inputs)


def _taken_out(held: _Held, name: str, parts: Parts) -> Parts:
    return parts.map(name, _itself, stays=True) if held.client else parts


def _itself(value: Any) -> Any:
    return value


def _nothing(part: Any) -> None:
    return None


def _labels(part: tuple[Any, ...]) -> Any:
    return part[0].index


def _on_host(rows: Rows) -> tuple[Any, Any]:
    return to_host(rows.X), to_host(rows.y)


def _joined(parts: Iterator[Parts]) -> Parts:
    each = list(parts)
    return each[0] if len(each) == 1 else Parts.drawing_on((node for one in each for node in one.nodes), *each)


@dataclass(frozen=True)
class Index:
    recipe: Recipe
    batches: tuple[_Batch, ...] = ()
    n_rows: int = 0
    classes: tuple[np.ndarray, ...] = ()  # per output, for a classifier

    def plus(self, data: Dataset, X: Any, y: Any) -> "Index":
        """This index and the rows of ``data``, which was made of X and y. Nothing that is there is rebuilt."""
        in_memory = Form.of((X, y)).kind == "memory"
        batch = _Batch(self.recipe, self.n_rows, data.form, (X, y) if in_memory else None)
        held = batch.build(data)
        classes = self.classes
        if self.recipe.classify:
            found = [each for each in (classes, *held.classes) if each]
            if len({labels.dtype.kind in "OUS" and isinstance(labels[0], str | bytes) for labels, *_ in found}) > 1:
                raise ValueError("The labels in y must be all text or all numbers, but some of each were fitted.")
            classes = tuple(np.unique(np.concatenate(output)) for output in zip(*found, strict=True))
        n_rows = self.n_rows + sum(n for *_, n in held.places)
        return dataclasses.replace(self, batches=(*self.batches, batch), n_rows=n_rows, classes=classes)

    def segments(self) -> Parts:
        return _joined(batch.held().segments for batch in self.batches)

    def copying(self, n_queries: int, n_features: int) -> Copying | None:
        """Whether so many queries repay copies of the index, or one merged of a host's segments.

        Every segment costs each query a few microseconds besides its scan, and a tree costs little else.
        """
        rows_per_query = self.n_rows / max(n_queries, 1)
        tree = n_features <= TREE_COLUMNS
        if n_queries < _WORTH_COPIES or (tree and rows_per_query > _TREE_ROWS_COPIED):
            return None
        mostly_scan = not tree and self.n_rows * n_features > _MOSTLY_SCAN
        from_workers = math.inf if mostly_scan else 1 + rows_per_query * (_QUERIES_PER_TREE_ROW if tree else 1)
        return Copying(functools.partial(merged, self.recipe), from_workers)

    def _lengths(self) -> tuple[int, ...]:
        return tuple(n for batch in self.batches for *_, n in batch.held().places)

    def to_shards(self) -> Shards:
        """The fitted rows, as tuples of X and y (or None) on the host."""
        return Shards(_joined(batch.rows(batch.held()) for batch in self.batches).view(_on_host), self._lengths())

    @property
    def form(self) -> Form:
        """That of the fitted data; Dask arrays if batches differ."""
        first, *others = (batch.form for batch in self.batches)
        if any(other.kind != first.kind for other in others):
            return Form("array")
        return dataclasses.replace(first, divisions=None) if others else first

    def apply_to_own_rows(self, step: Step, block: int, outputs: Output | tuple[Output, ...]) -> Any:
        """As `Dataset.apply`, with the fitted rows for X. Small parts are joined up to a ``block``."""
        form = self.form
        cut = max(block, _QUERY_BLOCK) if form.kind == "memory" else None
        rows = _joined(batch.rows(batch.held(), cut) for batch in self.batches)
        step = batched(step, None if cut else self._lengths(), block, self.recipe.metric)
        results = step.eagerly(rows) or step.plan(rows)(rows)
        labels = _joined(batch.labels(batch.held()) for batch in self.batches) if form.kind == "frame" else Parts(())
        return form.wrap(results, outputs, self._lengths(), labels)
