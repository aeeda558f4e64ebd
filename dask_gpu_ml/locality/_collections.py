"""Dask collections to parts and back. Every workaround for how Dask optimises them is reached from here."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.core import flatten
from dask.task_spec import Alias
from dask.typing import Key
from distributed import Future

from ._parts import Parts
from ._tasks import new_name


def from_collections(collections: Sequence[Any], project: bool = True) -> list[Parts]:
    """The row partitions of Dask arrays and frames. What they have in common is computed once.

    ``project`` narrows the frames' common source to the columns that these frames use. That renames its
    tasks, so use it only when no other part of the same source will be paired with these.
    """
    frames = [collection.expr for collection in collections if hasattr(collection, "expr")]
    if frames:
        from ._projection import lower_together

        frames = lower_together(frames) if project else [frame.lower_completely() for frame in frames]
    lowered = iter(frames)
    # Arrays are left unoptimised: fusing each alone would copy their common tasks.
    sources = [next(lowered) if hasattr(c, "expr") else _whole_rows(c) for c in collections]
    return [_from_graph(source.__dask_graph__(), list(flatten(source.__dask_keys__()))) for source in sources]


def _whole_rows(array: Any) -> Any:
    split = {axis: -1 for axis, count in enumerate(array.numblocks) if axis and count > 1}
    if any(np.isnan(array.shape[axis]) for axis in split):
        array = array.copy().compute_chunk_sizes()
    return array.rechunk(split, method="tasks") if split else array


def _from_graph(graph: Mapping[Key, Any], keys: list[Key]) -> Parts:
    graph = dict(graph)
    futures = {value.key: value for value in graph.values() if isinstance(value, Future)}
    tasks = convert_legacy_graph(graph)
    for task in tasks.values():
        # Dask puts futures straight into the arguments of tasks, as delayed(f)(future) does.
        futures.update((a.key, a) for a in getattr(task, "args", ()) if isinstance(a, Future))

    def resolved(key: Key) -> Key:
        while isinstance(tasks.get(key), Alias):  # a persisted frame's keys are aliases of its futures
            key = tasks[key].target
        return key

    parts = Parts(tuple(Alias(resolved(key)) for key in keys), tasks, futures).culled()
    reads_source = not parts.futures or any(not task.dependencies for task in parts.graph.values())
    return dataclasses.replace(parts, reads_source=reads_source)


def to_array(parts: Parts, name: str, lengths: Sequence[int] | None, meta: Any, *, stays: bool = False) -> Any:
    """A Dask array of ``parts``, with the type, dtype and trailing shape of ``meta``. See `Parts.map` for ``stays``."""
    import dask.array as da

    keyed, name = parts.keyed(name, stays=stays), new_name(name)
    graph = keyed.culled().as_dict()
    for i, target in enumerate(keyed.keys):
        key: Any = (name, i, *[0] * (meta.ndim - 1))
        # A task made just now is nobody else's, and can take the block's key itself.
        graph[key] = Alias(key, target) if keyed is parts else graph.pop(target).substitute({}, key=key)
    rows = (np.nan,) * len(parts) if lengths is None else tuple(lengths)
    return da.Array(graph, name, (rows, *((size,) for size in meta.shape[1:])), meta=meta)


def to_frame(parts: Parts, name: str, meta: Any, divisions: Sequence[Any] | None = None) -> Any:
    """A Dask frame or series of ``parts``."""
    from dask.dataframe import from_graph

    parts = parts.keyed(name).culled()
    divisions = tuple(divisions or (None,) * (len(parts) + 1))
    return from_graph(parts.as_dict(), meta, divisions, parts.keys, new_name(name))


def to_frame_lazily(frame: Any, plan: Callable[[Parts], Parts], meta: Any) -> Any:
    """``plan`` applied to the partitions of ``frame``, as a frame that can be assigned back to it."""
    from ._frame_steps import planned

    return planned(frame, plan, meta)
