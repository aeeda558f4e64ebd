"""What the estimators make of a block's neighbours, on the exec node."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from ..device import Array, alongside, namespace, to_host
from ._search import Nearest, Within

Weights = str | Callable[[Array], Array] | None

_VOTE_ITEMS = 1 << 20  # of the queries x classes table that `predict` holds at once


def distances_and_rows(found: Nearest) -> tuple[Array, Array]:
    return found.keys, found.rows


def rows_only(found: Nearest) -> Array:
    return found.rows


def flat(distances: bool, found: Within) -> tuple[Array, ...]:
    """Each query's count, and what `ragged` cuts by those."""
    counts = found.starts[1:] - found.starts[:-1]
    return (counts, found.distances, found.rows) if distances else (counts, found.rows)


def ragged(values: Array, counts: Array) -> np.ndarray:
    result = np.empty(len(counts), object)
    for i, (start, stop) in enumerate(itertools.pairwise(itertools.accumulate(counts.tolist(), initial=0))):
        result[i] = values[start:stop]
    return result


def ragged_distances_and_rows(found: Within) -> tuple[np.ndarray, np.ndarray]:
    counts, distances, rows = flat(True, found)
    return ragged(distances, counts), ragged(rows, counts)


def ragged_rows(found: Within) -> np.ndarray:
    counts, rows = flat(False, found)
    return ragged(rows, counts)


def graph(mode: str, n_fitted: int, found: Nearest | Within) -> Any:
    """Each row's entries stay in order of distance, and zero distances stay entries, as scikit-learn has them."""
    if isinstance(found, Nearest):
        m, k = found.rows.shape
        found = Within(np.arange(m + 1) * k, found.keys.reshape(-1), found.rows.reshape(-1))
    starts, distances, rows = map(to_host, found)
    values = distances if mode == "distance" else np.ones(len(rows))
    return scipy.sparse.csr_matrix((values, rows, starts), shape=(len(starts) - 1, n_fitted))


def _weights(weights: Weights, distances: Array) -> Array:
    xp = namespace(distances)
    if callable(weights):
        chosen = xp.asarray(weights(distances), np.float64) if len(distances) else distances
        if chosen.shape != distances.shape:
            raise ValueError(f"weights must return one weight per distance, {distances.shape}; got {chosen.shape}.")
        if not bool(chosen.any(axis=1).all()):
            raise ValueError(
                "All neighbors of some sample is getting zero weights. Change 'weights' so that one at least counts."
            )
        return chosen
    if weights != "distance":
        return xp.ones_like(distances)
    # Relative to the nearest, so that nothing overflows. Where it is at distance zero, only such rows count.
    exact = distances == 0
    return xp.where(exact, 1.0, distances[:, :1] / xp.where(exact, 1.0, distances))


def mean_target(weights: Weights, shape: tuple[int, ...], dtype: np.dtype, found: Nearest) -> Array:
    w = _weights(weights, found.keys)[:, :, None]
    return ((found.targets * w).sum(axis=1) / w.sum(axis=1)).reshape(len(w), *shape).astype(dtype)


def _votes(codes: Array, w: Array, n_classes: int) -> Array:
    xp = namespace(w)
    votes, queries = xp.zeros((len(w), n_classes)), xp.arange(len(w))
    for j in range(w.shape[1]):  # nearest first, so that every device adds in one order
        votes[queries, codes[:, j]] += w[:, j]
    return votes


def probabilities(weights: Weights, classes: Sequence[np.ndarray], found: Nearest) -> Array | tuple[Array, ...]:
    w, codes = _weights(weights, found.keys), found.targets
    assert codes is not None
    each = [_votes(codes[:, :, i], w, len(own)) / w.sum(axis=1)[:, None] for i, own in enumerate(classes)]
    return tuple(each) if len(each) > 1 else each[0]


def likeliest_class(weights: Weights, classes: Sequence[np.ndarray], found: Nearest) -> Array:
    """A tie goes to the first class. Labels that are not numbers come back on the host."""
    w, codes, xp = _weights(weights, found.keys), found.targets, namespace(found.keys)
    assert codes is not None
    columns = []
    for i, own in enumerate(classes):
        step = max(1, _VOTE_ITEMS // len(own))
        blocks = (slice(start, start + step) for start in range(0, max(len(w), 1), step))
        winners = xp.concatenate([_votes(codes[block, :, i], w[block], len(own)).argmax(axis=1) for block in blocks])
        columns.append(alongside(own, w)[winners] if own.dtype.kind in "biuf" else own[to_host(winners)])
    return columns[0] if len(columns) == 1 else namespace(columns[0]).stack(columns, axis=1)
