"""Chooses, from a sample, the centres that rows are coded against. Any choice gives the same answers.

Codes resolve about 1% of a row's distance from its centre. So one centre serves most data, but tight clusters
far apart, or a few dominant columns, need one each; whole cells can then be skipped too.
"""

from typing import NamedTuple

import numpy as np

from ._bound import LEVELS, SMALLEST_UNIT
from ._table import scattered_positions

_MOST_CELLS = 128
_ROWS_PER_CELL = 1024  # each query is coded again for each cell that it visits
_SAMPLES_PER_CELL = 8
_WORTH_IT = 0.45  # cells must shrink the mean distance to a centre at least to this
_GOOD_ENOUGH = 1.25  # and the fewest are taken that come this close to the most


class Cells(NamedTuple):
    centres: np.ndarray
    units: np.ndarray

    def nearest(self, points: np.ndarray) -> np.ndarray:
        shifted = self.centres - self.centres[0]
        return ((points - self.centres[0]) @ (-2 * shifted.T) + (shifted * shifted).sum(1)).argmin(1)


def sample_positions(n_rows: int) -> np.ndarray:
    size = min(n_rows, max(32, _SAMPLES_PER_CELL * min(_MOST_CELLS, n_rows // _ROWS_PER_CELL)))
    return scattered_positions(n_rows, size)


def choose_cells(sample: np.ndarray, n_rows: int) -> Cells:
    """``sample`` holds the points at `sample_positions` of ``n_rows``."""
    few = sample[:31]
    middle = np.sort(few, axis=0)[len(few) // 2]
    most = min(_MOST_CELLS, n_rows // _ROWS_PER_CELL)
    if most < 2:
        return Cells(middle[None], np.array([_unit(few - middle)]))
    owner, distance = _seed(sample - middle, most)
    groups = [np.flatnonzero(owner == cell) for cell in np.unique(owner)]
    # The mean of the nearer members, so that an outlier cannot drag the centre away.
    centres = [sample[group[np.argsort(distance[group])[: len(group) - len(group) // 4]]].mean(0) for group in groups]
    units = [_unit(sample[group[:64]] - centre) for group, centre in zip(groups, centres, strict=True)]
    typical = np.median(units)  # for cells whose one member is its own centre
    return Cells(np.array(centres), np.array([u if u > SMALLEST_UNIT else typical for u in units]))


def _unit(residuals: np.ndarray) -> float:
    """A step with which 8 bits cover nearly all values of a typical row."""
    largest = np.sort(abs(residuals).max(1))
    return max(1.5 * (largest[len(largest) // 2] or largest[-1]) / LEVELS, SMALLEST_UNIT)


def _seed(points: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Each point's cell and its distance there. Seeds are drawn in proportion to distance, after the origin."""
    products = points @ points.T
    norms = products.diagonal()
    distances = [np.sqrt(norms)]
    nearest, means = distances[0], [distances[0].mean()]
    for draw in np.random.default_rng(0).random(most - 1):
        seed = min(np.searchsorted(nearest.cumsum(), draw * nearest.sum()), len(points) - 1)
        distances.append(np.sqrt(np.maximum(norms + norms[seed] - 2 * products[seed], 0)))
        distances[-1][seed] = nearest[seed] if (distances[-1] < nearest[seed] / 2).sum() < 2 else 0  # a lone outlier
        nearest = np.minimum(nearest, distances[-1])
        means.append(nearest.mean())
    count = 1 + int(np.argmax(means <= _GOOD_ENOUGH * means[-1])) if means[-1] < _WORTH_IT * means[0] else 1
    chosen = np.array(distances[:count])
    return chosen.argmin(0), chosen.min(0)
