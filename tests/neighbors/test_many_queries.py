"""Many queries against a small index, which a host's workers then copy and take turns at."""

import os
import signal
from collections import Counter

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
import scipy.sparse
from distributed import get_task_stream

from dask_gpu_ml.locality import Copying, Parts
from dask_gpu_ml.locality._copying import rotas
from dask_gpu_ml.locality._layout import Capacity, arrange
from dask_gpu_ml.locality._placement import Tasks
from dask_gpu_ml.neighbors import KNeighborsClassifier, NearestNeighbors
from tests.clusters import eventually, own_cluster, received_keys, spread, task_keys
from tests.neighbors.reference import nearest

RNG = np.random.default_rng(0)
X, Q = RNG.integers(2, size=(600, 32)).astype(float), RNG.integers(2, size=(8400, 32)).astype(float)  # full of ties
EXPECTED = nearest(Q, X, 5)[1]


def tasks_by_worker(stream, name):
    return Counter(task["worker"] for task in stream.data if dask.utils.key_split(task["key"]) == name)


@pytest.mark.parametrize("lengths", [[600], [100, 200, 0, 50, 250]], ids=["one part", "several"])
@pytest.mark.parametrize("queries", [da.from_array(Q, (2100, 32)), dd.from_array(Q, 2100)], ids=["array", "frame"])
def test_each_block_is_searched_once_and_workers_take_turns(client, lengths, queries):
    model = NearestNeighbors().fit(spread(client, X, lengths))
    before = task_keys(client)
    with get_task_stream(client) as stream:
        found = model.kneighbors(queries, return_distance=False).compute()
    np.testing.assert_array_equal(found, EXPECTED)
    assert tasks_by_worker(stream, "kneighbors") == dict.fromkeys(client.nthreads(), 2)
    assert not received_keys(client) & {*model._index.segments().keys}  # or Dask might drop the original
    eventually(lambda: task_keys(client) <= before)


def test_host_placement_makes_no_copies(client):
    model = NearestNeighbors().fit(spread(client, X, [300, 300]))
    with get_task_stream(client) as stream, dask.config.set({"gpu-ml.placement": "host"}):
        found = model.kneighbors(dd.from_array(Q, 2100).clear_divisions(), return_distance=False).compute()
    np.testing.assert_array_equal(found, EXPECTED)
    assert not tasks_by_worker(stream, "copy-index")


@pytest.mark.parametrize("second", [np.asarray, np.int8, scipy.sparse.csr_array])
def test_batches_of_other_types_and_classes_merge(client, second):
    labels = np.array(["b", "c", "a", "dd"])[np.r_[RNG.integers(2, size=400), RNG.integers(4, size=200)]]
    model = KNeighborsClassifier().fit(spread(client, X[:400].astype("f4"), [100] * 4), labels[:400].astype("U1"))
    model.partial_fit(second(X[400:]), labels[400:])
    queries = da.from_array(Q, (2100, 32))
    votes = (labels[EXPECTED][:, :, None] == model.classes_).mean(axis=1)
    np.testing.assert_allclose(model.predict_proba(queries).compute(), votes)


def test_radius_search_and_the_fitted_rows_as_queries(client):
    rows = RNG.standard_normal((8400, 32))
    model = NearestNeighbors().fit(spread(client, rows, [2100] * 4))
    with get_task_stream(client) as stream:
        found, graph = dask.compute(model.kneighbors(return_distance=False), model.radius_neighbors_graph(radius=5.5))
    distances, expected = nearest(rows[::20], rows, 6)
    assert tasks_by_worker(stream, "copy-index")
    np.testing.assert_array_equal(found[::20], expected[:, 1:])
    np.testing.assert_array_equal(np.minimum(np.diff(graph.indptr)[::20], 5), (distances[:, 1:] <= 5.5).sum(axis=1))


def test_a_lazy_result_outlives_a_worker_whose_turn_it_was():
    with own_cluster() as client:
        model = NearestNeighbors().fit(da.from_array(X, (100, 32)))
        found = model.kneighbors(da.from_array(Q, (2100, 32)), return_distance=False)
        os.kill(next(iter(client.run(os.getpid).values())), signal.SIGKILL)
        np.testing.assert_array_equal(found.compute(), EXPECTED)


def turns(holders, nbytes=100, from_workers=2):
    """For two hosts of four workers: how many runs each has, and who takes the first run in four blocks."""
    index = Parts.of_values(holders)
    workers = {f"tcp://{host}:{port}": Capacity(1, 8000) for host in "ab" for port in range(1, 5)}
    held = {key: [f"tcp://{holder}"] for key, holder in index.values.items()}
    layout = arrange([node.dependencies for node in index.nodes], held, dict.fromkeys(held, nbytes), workers)
    hosts = (rota.prepared(Tasks("copy", "cpu")) for rota in rotas(index, layout, Copying(list, from_workers)))
    return [(len(rota.runs), " ".join(rota.turn(block)[0].worker[6:] for block in range(4))) for rota in hosts]


def test_copies_stay_on_their_host_and_within_its_workers_memory():
    assert turns(["a:2", "b:1", "b:2"]) == [(1, "a:2 a:1 a:3 a:4"), (1, "b:1 b:2 b:3 b:4")]
    assert turns(["b:1", "b:2"], from_workers=5) == [(2, "b:1 b:3 b:1 b:3")]
    assert turns(["b:1", "b:2", "b:3"], from_workers=5) == [(3, "b:1 b:1 b:1 b:1")]
    assert turns(["b:1", "b:2"], nbytes=501) == [(2, "b:1 b:1 b:1 b:1")]
