"""Where the work runs, what moves, what is left behind, and bad input."""

import os
import pickle
import signal

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_task_stream

from dask_gpu_ml.device import handle_counts
from dask_gpu_ml.locality import locate
from dask_gpu_ml.neighbors import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from tests.clusters import eventually, own_cluster, received_keys, spread, task_keys
from tests.neighbors.reference import assert_neighbours, nearest

RNG = np.random.default_rng(0)
X, Q = RNG.standard_normal((600, 20)), RNG.standard_normal((40, 20))
Y = RNG.integers(3, size=600)


@pytest.mark.parametrize("queries", [Q, da.from_array(Q, 20), dd.from_array(Q, 20)], ids=["memory", "array", "frame"])
def test_the_index_never_crosses_a_socket(client, placement, queries):
    rows = spread(client, X, [100, 200, 50, 250])
    exec_node = locate(rows).hosts[0].exec_node
    model = NearestNeighbors().fit(rows)
    before = client.run(handle_counts)
    with get_task_stream(client) as stream:
        found = dask.compute(*model.kneighbors(queries))
    assert_neighbours([np.asarray(each) for each in found], Q, X)
    assert not received_keys(client) & {*model._index.segments().keys, *(f.key for f in client.futures_of(rows))}
    searched_on = {task["worker"] for task in stream.data if dask.utils.key_split(task["key"]) == "kneighbors"}
    opened = client.run(handle_counts)[exec_node]["opened"] - before[exec_node]["opened"]
    if placement == "host":
        assert searched_on == {exec_node}
        assert opened == 1 + isinstance(queries, dd.DataFrame)  # small partitions of an array are searched together
    else:
        assert searched_on == set(client.nthreads())
        assert not opened
    eventually(lambda: not any(counts["live"] for counts in client.run(handle_counts).values()))


@pytest.mark.parametrize(
    ("method", "n_queries", "rounds"), [("kneighbors", 1, 1), ("kneighbors", 600, 2), ("predict", 1, 2)]
)
def test_a_few_neighbours_take_one_round_but_labels_stay_on_the_workers(client, method, n_queries, rounds):
    model = KNeighborsClassifier().fit(spread(client, X, [300, 300]), spread(client, Y, [300, 300]))
    with get_task_stream(client) as stream:
        getattr(model, method)(X[:n_queries])
    assert {dask.utils.key_split(task["key"]) for task in stream.data} == {*[method, f"{method}-combine"][:rounds]}


def test_workers_with_no_rows_change_nothing(client, placement):
    first, _ = sorted(client.nthreads())
    for rows in (spread(client, X, [600, 0]), spread(client, X, [300, 300], [first])):
        assert_neighbours(NearestNeighbors().fit(rows).kneighbors(Q), Q, X)


@pytest.mark.parametrize("mode", ["worker", "host"])
def test_six_thread_workers(mode):
    with own_cluster(6, 2, processes=False) as client, dask.config.set({"gpu-ml.placement": mode}):
        model = NearestNeighbors().fit(spread(client, X, [100] * 6))
        assert len(model._index.segments()) == 6
        assert_neighbours(model.kneighbors(Q), Q, X)


def test_a_model_outlives_a_worker_and_once_pickled_its_cluster():
    expected = KNeighborsClassifier().fit(X, Y).predict_proba(Q)
    with own_cluster() as client:
        model = KNeighborsClassifier().fit(da.from_array(X, (100, 20)), da.from_array(Y, 100))
        from_memory = KNeighborsClassifier().fit(X, Y)
        scattered = NearestNeighbors().fit(spread(client, X, [300, 300]))
        os.kill(next(iter(client.run(os.getpid).values())), signal.SIGKILL)
        np.testing.assert_array_equal(model.predict_proba(Q), expected)
        np.testing.assert_array_equal(from_memory.predict_proba(Q), expected)
        with pytest.raises(RuntimeError, match="scattered, and a worker that held them was lost"):
            scattered.kneighbors(Q)
        saved = pickle.dumps(model)
    np.testing.assert_array_equal(pickle.loads(saved).predict_proba(Q), expected)
    np.testing.assert_array_equal(from_memory.predict_proba(Q), expected)
    with pytest.raises(RuntimeError, match="its cluster was closed"):
        model.predict(Q)


def test_a_model_fitted_without_a_cluster_moves_onto_one(shared_client):
    from tests.clusters import use

    model = NearestNeighbors().fit(da.from_array(X, (100, 20)))
    with use(shared_client):
        np.testing.assert_array_equal(model.kneighbors(da.from_array(Q, 20))[1], nearest(Q, X, 5)[1])
        assert model._index.segments().persisted
        assert model.kneighbors()[1].shape == (600, 5)


def test_a_deleted_model_leaves_nothing(client, placement):
    before = task_keys(client)
    model = NearestNeighbors().fit(da.from_array(X, (100, 20)))
    model.kneighbors(Q)
    del model
    eventually(lambda: task_keys(client) <= before)


def spoilt(value):
    rows = X.copy()
    rows[450, 3] = value
    return rows


def frame(**changes):
    return dd.from_pandas(pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(**changes), 3)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (da.from_array(spoilt(np.nan), (200, 20)), "NaN in column 3, row 50 of partition 2"),
        (da.from_array(spoilt(-np.inf).astype("f2"), (200, 20)), "infinity in column 3"),
        (da.from_array(spoilt(1e200), (200, 20)), "at most 1e\\+150"),
        (frame(b=spoilt(np.nan)[:, 3]), "NaN in column 'b'"),
        (frame(b=pd.array(spoilt(np.nan)[:, 3], "Float32")), "column 'b' contains NaN or null"),
        (frame(b="text"), "column 'b' must be numeric"),
        (frame().query("a > 100"), "0 sample"),
    ],
)
def test_bad_rows_are_named_and_nothing_is_left(client, placement, rows, message):
    model = NearestNeighbors().fit(X)
    before, state = task_keys(client), dict(vars(model))
    with pytest.raises(ValueError, match=message) as held:
        model.fit(rows)
    assert vars(model) == state
    eventually(lambda: task_keys(client) <= before)
    assert held.traceback


def test_bad_queries(anywhere):
    model = NearestNeighbors().fit(frame())
    with pytest.raises(ValueError, match="Feature names unseen at fit time:\n- c"):
        model.kneighbors(frame().rename(columns={"b": "c"}))
    with pytest.raises(ValueError, match="same order"):
        model.kneighbors(frame()[["b", "a"]])
    with pytest.raises(ValueError, match="NaN in column 'b'"):
        model.kneighbors(frame(b=spoilt(np.nan)[:, 3]))[0].compute()
    with pytest.raises(ValueError, match="radius must be one number, 0 or more; got -1"):
        model.radius_neighbors(radius=-1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (NearestNeighbors(metric="hamming"), "'metric' parameter .* must be a str among .*'cosine'"),
        (NearestNeighbors(radius=-1), "'radius' parameter"),
        (NearestNeighbors(metric="haversine"), "latitude and longitude"),
        (NearestNeighbors(metric_params={"w": np.ones(20)}), "got \\['w'\\]"),
        (KNeighborsRegressor(metric="inner_product", weights="distance"), "inner_product does not give"),
    ],
)
def test_bad_parameters_are_refused_by_name(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y)


def test_a_result_that_cannot_fit_is_refused_before_it_is_searched():
    rows = np.random.default_rng(0).standard_normal((200_000, 20), "f4")
    model = NearestNeighbors().fit(rows)
    with pytest.raises(MemoryError, match="Ask for fewer neighbours"):
        model.kneighbors(n_neighbors=150_000)
    with pytest.raises(MemoryError, match="Use a smaller radius"):
        model.radius_neighbors(rows, radius=1e3)
