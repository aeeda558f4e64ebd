"""Like in, like out: results take the form, partitions and index of the input."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..device import alongside, cudf_frame, is_cudf, is_device_array, to_host
from ..locality import Parts, Step, compute, to_array, to_frame, to_frame_lazily
from ._nest import Spec, concatenate, is_nest, leaves
from ._shards import Shards
from ._sources import is_collection


@dataclass(frozen=True)
class Output:
    """One array that a step gives for each part."""

    name: str
    shape: tuple[int, ...]  # of one row
    dtype: Any
    columns: Sequence[Any] | None = None  # for a frame; by default 0, 1, ...
    sparse: bool = False

    @property
    def fits_frame(self) -> bool:
        return not self.sparse and len(self.shape) < 2

    def empty(self, like: Any = None) -> Any:
        """Without rows. Dense numbers lie on the device of ``like``."""
        if self.sparse:
            import scipy.sparse

            return scipy.sparse.csr_matrix((0, *self.shape), dtype=self.dtype)
        empty = np.empty((0, *self.shape), self.dtype)
        return alongside(empty, like) if empty.dtype.kind in "biuf" else empty


@dataclass(frozen=True)
class Form:
    """What kind of container the input was."""

    kind: str  # "memory", "array", "frame" or "shards"
    empty_index: Any = None
    divisions: tuple[Any, ...] | None = None
    device_meta: Any = None  # of a Dask array whose blocks lie on a GPU

    @classmethod
    def of(cls, data: Any) -> "Form":
        found = leaves(data)
        if any(isinstance(leaf, Shards) for leaf in found):
            return cls("shards")
        if not any(map(is_collection, found)):
            return cls("memory")
        if is_nest(data) or hasattr(data, "chunks"):
            metas = (getattr(leaf, "_meta", None) for leaf in found)
            return cls("array", device_meta=next(filter(is_device_array, metas), None))
        return cls("frame", data._meta.index, data.divisions)

    def as_frames(self, outputs: Sequence[Output]) -> bool:
        return self.kind == "frame" and all(output.fits_frame for output in outputs)

    def wrap(
        self,
        results: Parts,
        outputs: Output | tuple[Output, ...],
        lengths: tuple[int, ...] | None,
        indexes: Parts,
        here: bool = False,
    ) -> Any:
        """``results`` in this form. ``indexes`` are the parts' indexes, looked at only for frames."""
        each = outputs if isinstance(outputs, tuple) else (outputs,)
        if self.kind == "memory":
            return concatenate(compute(results, here))
        if self.as_frames(each):
            wide = _with_index(results, indexes)
            return _split(to_frame(wide, each[0].name, _wide_meta(each, self.empty_index), self.divisions), outputs)
        pieces = [results.view(operator.itemgetter(i)) for i in range(len(each))] if each is outputs else [results]
        wrapped = [
            Shards(parts, lengths, Spec.of(output.empty()))
            if self.kind == "shards"
            else to_array(parts, output.name, lengths, output.empty(self.device_meta), stays=True)
            for parts, output in zip(pieces, each, strict=True)
        ]
        return tuple(wrapped) if each is outputs else wrapped[0]


def apply(
    data: Any,
    shards: Shards,
    step: Step,
    outputs: Output | tuple[Output, ...],
    *,
    prepare: Callable[[Parts], Parts],
    here: bool = False,
) -> Any:
    """Run ``step`` on ``prepare(parts)`` of ``shards``, which were made from ``data``.

    For each part the step gives an array, or a tuple of them, as ``outputs`` describes. With ``here``,
    in-memory data stays in this process: for steps that cost less than sending it would.
    """
    form, each = Form.of(data), outputs if isinstance(outputs, tuple) else (outputs,)
    parts = prepare(shards.parts)
    # Without divisions, Dask can assign only a lazy result back to its frame; a persisted one it would shuffle.
    results = None if form.as_frames(each) and not data.known_divisions else step.eagerly(parts)
    if results is None:
        plan = step.plan(parts)
        if form.as_frames(each):
            on_frame = functools.partial(_on_frame, prepare, plan)
            return _split(to_frame_lazily(data, on_frame, _wide_meta(each, form.empty_index)), outputs)
        results = plan(parts)
    return form.wrap(results, outputs, shards.known_lengths, shards.parts.view(_index), here)


_index = operator.attrgetter("index")


def _on_frame(prepare: Callable[[Parts], Parts], plan: Callable[[Parts], Parts], parts: Parts) -> Parts:
    return _with_index(plan(prepare(parts)), parts.view(_index))


def _with_index(results: Parts, indexes: Parts) -> Parts:
    # The index gets a task of its own, so that the whole partition need not travel to the result.
    return results.zip(indexes.keyed("index")).view(_wide_frame)


def _wide_frame(part: tuple[Any, Any]) -> Any:
    """All outputs in one frame, so that they are computed once."""
    import pandas as pd

    result, index = part
    results = result if isinstance(result, tuple) else (result,)
    if is_cudf(index):
        return cudf_frame(results, index)
    arrays = map(to_host, results)
    # An explicit dtype, or pandas would type text by its values and empty partitions would differ.
    frames = [pd.DataFrame(array, dtype="str" if array.dtype.kind == "U" else array.dtype) for array in arrays]
    return pd.concat(frames, axis=1, ignore_index=True).set_axis(index)


def _wide_meta(outputs: Sequence[Output], index: Any) -> Any:
    return _wide_frame((tuple(output.empty() for output in outputs), index))


def _split(wide: Any, outputs: Output | tuple[Output, ...]) -> Any:
    results, start = [], 0
    for output in outputs if isinstance(outputs, tuple) else (outputs,):
        width = output.shape[0] if output.shape else 1
        if output.shape:
            columns = list(range(width) if output.columns is None else output.columns)
            results.append(wide.map_partitions(_columns, start, columns, meta=_columns(wide._meta, start, columns)))
        else:
            results.append(wide[start].rename(output.name))
        start += width
    return tuple(results) if isinstance(outputs, tuple) else results[0]


def _columns(wide: Any, start: int, names: Sequence[Any]) -> Any:
    part = wide.iloc[:, start : start + len(names)].copy(deep=False)
    part.columns = list(names)  # cuDF has no set_axis
    return part
