"""Predictor: a trained model applied to every row, with results in the form of the input."""

import copy
import dataclasses
import functools
import numbers
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ..data import (
    Form,
    Output,
    Shards,
    Spec,
    apply,
    as_leaves,
    columns_used,
    fill,
    is_sparse,
    leaves,
    map_leaves,
    require_selection,
    selectable,
    take_rows,
)
from ..locality import Parts, PerPart, awaitable, compute, current_client, recovering, to_frame_lazily
from ._batches import PROBE_ROWS, Job
from ._models import Packed, unload
from ._tables import column_names, with_outputs

_STEP = "predict"


class Predictor:
    """Runs ``model`` where the data lies. Each worker receives and loads it once.

    Parameters
    ----------
    model : the path of an ``.onnx`` or OpenVINO ``.xml`` file; a model of ONNX, ONNX Runtime, OpenVINO, PyTorch
        or Keras; or a fitted estimator. It is copied now. Or a factory: a function without arguments that each
        worker calls, and that returns any of those, or a function of a batch.
    batch_size : rows per call of the model. By default its fixed size if it has one, or a few megabytes.
    method : of an estimator. By default ``predict``, or ``transform`` if it has none.
    cast : allow input to be rounded to the model's dtype, such as float64 to float32.
    """

    def __init__(
        self, model: Any, batch_size: int | None = None, *, method: str | None = None, cast: bool = False
    ) -> None:
        if batch_size is not None and not (isinstance(batch_size, numbers.Integral) and batch_size > 0):
            raise ValueError(f"batch_size must be a whole number of at least 1; got {batch_size!r}.")
        self.batch_size, self.cast = batch_size, cast
        self._model = Packed.of(model, method)
        self._last_job: Job | None = None
        weakref.finalize(self._model, unload, self._model.token)

    @awaitable
    @recovering
    def predict(self, data: Any, feature_cols: Any = None, *, output_col: str = "prediction") -> Any:
        """The model's outputs, in order. Lazy data gives a lazy result, after a trial on its first rows.

        Arrays give arrays. Shards of dicts, and tables with ``feature_cols``, gain ``output_col``.
        ``feature_cols`` is a name, a `Column`, a list of columns to stand side by side, or a tuple or dict of
        these for several inputs. For Shards of dicts it is "x" by default.
        """
        job = Job(self._model, copy.deepcopy(feature_cols), self.batch_size, self.cast)
        if hasattr(data, "sparkSession"):
            from . import _spark

            return _spark.predict(data, job, output_col, functools.partial(_probed, here=True, runs_here=False))
        gain = functools.partial(with_outputs, output_col)
        if isinstance(data, Shards):
            return self._on_shards(data, job, gain)
        if feature_cols is None:
            return self._as_arrays(data, job)
        named = type(data) is dict or hasattr(data, "columns")
        require_selection(feature_cols, column_names(data) if named else None)
        names = columns_used(feature_cols)
        if Form.of(data).kind == "frame":
            shards = Shards.of_nest(data[names], project=True)
            job = self._tried(job, shards, shards.head(PROBE_ROWS))
            plan = functools.partial(_beside, PerPart(_STEP, job).plan(Parts(())), gain)
            return to_frame_lazily(data, plan, gain((data._meta, job.outputs)))
        if type(data) is dict:
            return gain((data, self._as_arrays({name: data[name] for name in names}, job)))
        return gain((data, self._as_arrays(data[names] if hasattr(data, "iloc") else data.select(names), job)))

    def _on_shards(self, shards: Shards, job: Job, gain: Callable[[Any], Any]) -> Shards:
        sample = shards.head(PROBE_ROWS)
        if job.selection is None and type(sample) is dict:
            if "x" not in sample:
                raise ValueError(
                    f"Shards of dicts are read at 'x', but these have {list(sample)}. "
                    "Name the inputs with feature_cols=."
                )
            job = dataclasses.replace(job, selection="x")
        job = self._tried(job, shards, sample)
        step = PerPart(_STEP, job)
        results = step.eagerly(shards.parts) or step.plan(shards.parts)(shards.parts)
        if job.selection is None:
            return Shards(results, shards.known_lengths, map_leaves(Spec.of, job.outputs))
        spec = map_leaves(Spec.of, gain((take_rows(sample, np.arange(0)), job.outputs)))
        return Shards(shards.parts.zip(results).view(gain), shards.known_lengths, spec)

    def _as_arrays(self, data: Any, job: Job) -> Any:
        if job.selection is None and hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
            job = dataclasses.replace(job, selection=column_names(data))
        data = as_leaves(data)
        shards = Shards.of_nest(data, project=True)
        job = self._tried(dataclasses.replace(job, flat=True), shards, shards.head(PROBE_ROWS))
        outputs = tuple(Output("prediction", e.shape[1:], e.dtype, sparse=is_sparse(e)) for e in leaves(job.outputs))
        results = apply(data, shards, PerPart(_STEP, job), outputs, prepare=_unchanged, here=_stays_here(job, shards))
        return fill(job.outputs, results)

    def _tried(self, job: Job, shards: Shards, sample: Any) -> Job:
        if job.selection is not None:
            require_selection(job.selection, selectable(sample))
        # A model is tried here, which saves sending it twice. A factory is tried on a worker, which keeps its model.
        runs_here = _stays_here(job, shards) or current_client(shards.parts) is None
        job, last = _probed(job, sample, job.model.kind is not None, runs_here), self._last_job
        # The cluster keeps a job that it was sent for as long as this process does.
        self._last_job = job = last if last and last.description == job.description else job
        return job


def _beside(plan: Callable[[Parts], Parts], gain: Callable[[Any], Any], parts: Parts) -> Parts:
    return parts.zip(plan(parts)).view(gain)


def _unchanged(parts: Parts) -> Parts:
    return parts


def _stays_here(job: Job, shards: Shards) -> bool:
    """Data too small to be cut for a cluster is not worth sending; but a factory may work only there."""
    return shards.parts.in_memory and shards.n_shards == 1 and job.model.kind is not None


def _probed(job: Job, sample: Any, here: bool, runs_here: bool) -> Job:
    """The job with its outputs known. A caller that only hands out the work keeps off the GPU."""
    trial = Parts.of_values([sample]).map("try-model", job.probe, "cpu" if here and not runs_here else None)
    return dataclasses.replace(job, outputs=compute(trial, here)[0])
