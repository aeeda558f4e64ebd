"""Turns a nest of arrays, frames, Dask collections and Shards into one sequence of aligned parts."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from dask.task_spec import List, Task

from ..device import adopt, is_device_array
from ..locality import Parts, compute, current_client, from_collections
from ._nest import Spec, concatenate, count_rows, fill, is_nest, is_sparse, is_table, map_leaves, slice_rows

_UPLOAD_BYTES = 1 << 27  # the largest part that in-memory data is cut into for a cluster
_WORTH_SPREADING_BYTES = 1 << 20


@dataclass(frozen=True)
class Source:
    """One input: a leaf, or the whole nest of some Shards."""

    name: str
    parts: Parts
    lengths: tuple[int, ...] | None
    spec: Any  # None where only a computed part can tell
    cut_freely: bool = False  # a whole array in memory, which costs nothing to cut


def is_collection(value: Any) -> bool:
    return hasattr(value, "__dask_graph__")


def as_leaves(data: Any) -> Any:
    """``data`` with every leaf an array, frame, Dask collection or Shards that can be sliced by rows."""
    if is_nest(data) and not _is_literal(data):
        items = map(as_leaves, data.values() if type(data) is dict else data)
        return dict(zip(data, items, strict=True)) if type(data) is dict else type(data)(items)
    return as_leaf(data)


def as_leaf(data: Any) -> Any:
    if data is None or is_collection(data) or is_table(data) or hasattr(data, "n_shards"):
        return data
    if hasattr(data, "sparkSession"):
        from ._spark import from_spark

        return from_spark(data)
    if hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__"):
        from ._arrow import from_arrow

        return from_arrow(data)
    data = adopt(data)
    if is_sparse(data) or is_device_array(data):
        return data.tocsr() if is_sparse(data) else data
    if np.ma.is_masked(data):
        raise ValueError("Masked arrays must have no masked values. Fill or drop them first.")
    array = np.asarray(data)
    if array.ndim == 0:
        raise ValueError(f"Expected an array, a frame or a Dask collection with rows; got {data!r:.80}.")
    return array


def _is_literal(nest: Any) -> bool:
    """Whether a list is itself an array, written out as numbers or text."""
    while type(nest) in (list, tuple) and nest:
        nest = nest[0]
    return np.isscalar(nest) or (type(nest) is list and not nest)


def resolve(named: Sequence[tuple[str, Any]], project: bool) -> list[Source]:
    """``project`` lets frames read only the columns in use, unless another leaf may need their tasks as they are."""
    project = project and not any(_hides_its_source(leaf) for _, leaf in named)
    lazy = iter(from_collections([leaf for _, leaf in named if is_collection(leaf)], project))
    sources = []
    for name, leaf in named:
        if is_collection(leaf):
            sources.append(_of_collection(name, leaf, next(lazy)))
        elif hasattr(leaf, "n_shards"):
            sources.append(Source(name, leaf.parts, leaf.known_lengths, leaf.known_spec))
        else:
            sources.append(Source(name, Parts.of_values([leaf]), (leaf.shape[0],), Spec.of(leaf), cut_freely=True))
    return sources


def _hides_its_source(leaf: Any) -> bool:
    """Shards, and Dask arrays of unknown length, may have been made of a frame. Computed twice, it could mispair."""
    if is_collection(leaf):
        return hasattr(leaf, "chunks") and math.isnan(leaf.size)
    return hasattr(leaf, "n_shards")


def _of_collection(name: str, collection: Any, parts: Parts) -> Source:
    if not hasattr(collection, "chunks"):
        return Source(name, parts, None, Spec.of(collection._meta))
    if collection.ndim == 0:
        raise ValueError(f"{name} must have rows; got a scalar.")
    rows, shape = collection.chunks[0], collection.shape[1:]
    spec = None if np.isnan(shape).any() else Spec.of(collection._meta, shape)
    return Source(name, parts, None if np.isnan(rows).any() else tuple(rows), spec)


def paired(parts: Parts, items: Iterable[Any]) -> Parts:
    """Each part in a tuple with its own item, such as its position."""
    return parts.view(_pair, items)


def _pair(part: Any, item: Any) -> tuple[Any, Any]:
    return part, item


def count(parts: Parts) -> tuple[int, ...]:
    return tuple(compute(parts.map("count-rows", count_rows), here=True))


def even_lengths(total: int, n_parts: int) -> tuple[int, ...]:
    return tuple(b - a for a, b in itertools.pairwise(-(-total * i // n_parts) for i in range(n_parts + 1)))


def align(template: Any, sources: Sequence[Source], n_parts: int | None = None) -> tuple[Parts, tuple[int, ...] | None]:
    """Parts shaped like ``template``, and their lengths if known. Rows pair by position.

    The first source that is already partitioned sets the partitions.
    """
    lead = next((source for source in sources if not source.cut_freely), sources[0])
    if all(source is lead or _cut_alike(lead, source) for source in sources):
        pieces = [source.parts for source in sources]
        target = next((source.lengths for source in sources if source.lengths is not None), None)
    else:
        lengths = _count_together(sources)
        totals = [sum(each) for each in lengths]
        if len(set(totals)) > 1:
            found = ", ".join(f"{source.name} has {total}" for source, total in zip(sources, totals, strict=True))
            raise ValueError(f"Found input variables with inconsistent numbers of samples: {found}.")
        target = lengths[next(i for i, source in enumerate(sources) if source is lead)]
        pieces = [recut(source.parts, own, target) for source, own in zip(sources, lengths, strict=True)]

    names = [source.name for source in sources]
    if is_nest(template):
        # Only partitions of one lazy source are expected to carry the same index.
        related = [source.lengths is None and source.parts.shares_work_with(lead.parts) for source in sources]
        parts = pieces[0].zip(*pieces[1:]).view(_Assemble(template, names, related), range(len(pieces[0])))
    else:
        parts = pieces[0]
    if n_parts is None and lead.cut_freely:
        n_parts = _parts_for_cluster(parts)
    if n_parts is None or (n_parts == 1 and len(parts) == 1):
        return parts, target
    target = count(parts) if target is None else target
    even = even_lengths(sum(target), n_parts)
    result = recut(parts, target, even)
    # A task each, or persisting would leave the new parts inside the old ones, where they cannot be moved.
    return result if result is parts or result.in_memory else result.keyed("repartition"), even


def _cut_alike(a: Source, b: Source) -> bool:
    if a.lengths is not None and b.lengths is not None:
        return a.lengths == b.lengths
    # Counting would compute a common source twice. Each pair of parts is checked when it is assembled.
    return len(a.parts) == len(b.parts) and a.parts.shares_work_with(b.parts)


def _count_together(sources: Sequence[Source]) -> list[tuple[int, ...]]:
    unknown = [source.parts for source in sources if source.lengths is None]
    everything = Parts.drawing_on([node for parts in unknown for node in parts.nodes], *unknown)
    counted = iter(count(everything) if unknown else ())
    return [s.lengths if s.lengths is not None else tuple(itertools.islice(counted, len(s.parts))) for s in sources]


def _parts_for_cluster(parts: Parts) -> int:
    nbytes = sum(map(sizeof, parts.values.values()))
    if nbytes < _WORTH_SPREADING_BYTES or (client := current_client(parts)) is None:
        return 1
    workers = max(1, len(client.nthreads()))
    return workers * math.ceil(nbytes / workers / _UPLOAD_BYTES)


def recut(parts: Parts, lengths: Sequence[int], target: Sequence[int]) -> Parts:
    """The same rows in parts of the ``target`` lengths."""
    if tuple(lengths) == tuple(target):
        return parts
    starts = np.cumsum([0, *lengths])
    nodes = []
    for begin, end in itertools.pairwise(itertools.accumulate(target, initial=0)):
        first = min(int(np.searchsorted(starts, begin, "right")) - 1, len(lengths) - 1)
        last = max(int(np.searchsorted(starts, end, "left")), first + 1)
        cuts = [
            Task(None, _cut, parts.nodes[i], lengths[i], int(max(begin - starts[i], 0)), int(end - starts[i]))
            for i in range(first, last)
        ]
        nodes.append(cuts[0] if len(cuts) == 1 else Task(None, concatenate, List(*cuts)))
    result = Parts.drawing_on(nodes, parts)
    # Values are cut now, so that each worker is sent its own rows only.
    return Parts.of_values(compute(result)) if parts.in_memory and not parts.graph else result


def _cut(part: Any, expected: int, start: int, stop: int) -> Any:
    if count_rows(part) != expected:
        raise ValueError(
            f"A partition that had {expected} rows now has {count_rows(part)}. "
            "Its source changes each time it is computed, or its chunk sizes are wrong: persist it first."
        )
    return slice_rows(part, start, min(stop, expected))


class _Assemble:
    """Puts one part of each source into the nest, checking that their rows pair up."""

    def __init__(self, template: Any, names: Sequence[str], related: Sequence[bool]) -> None:
        self._template, self._names, self._related = map_leaves(lambda _: 0, template), names, related

    def __call__(self, pieces: Sequence[Any], partition: int) -> Any:
        rows = [count_rows(piece) for piece in pieces]
        if len(set(rows)) > 1:
            found = ", ".join(f"{name} has {n}" for name, n in zip(self._names, rows, strict=True))
            raise ValueError(
                f"Found input variables with inconsistent numbers of samples in partition {partition}: {found}. "
                "Filter the data before taking the inputs from it."
            )
        tables = [
            (n, p) for n, p, related in zip(self._names, pieces, self._related, strict=True) if related and is_table(p)
        ]
        for name, table in tables[1:]:
            ours, theirs = tables[0][1].index, table.index
            if not ours.equals(theirs) and ours.sort_values().equals(theirs.sort_values()):
                raise ValueError(
                    f"{tables[0][0]} and {name} hold the same rows in different orders in partition {partition}. "
                    "Shuffle or sort the data before taking the inputs from it."
                )
        return fill(self._template, pieces)
