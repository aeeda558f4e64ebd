"""Every estimator on a GPU gives what it gives on a CPU, and device data stays on the device."""

import contextlib
import os
import pickle
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import wait
from distributed.protocol import deserialize, serialize
from sklearn.base import clone, is_classifier

from dask_gpu_ml import Shards, linear_model, load, metrics, save
from dask_gpu_ml.device import current_gpu, handle_counts, is_device_array, overlapped, to_gpu, to_host
from dask_gpu_ml.feed import Feed
from dask_gpu_ml.inference import Predictor
from dask_gpu_ml.locality import PerPart, compute, from_collections, locate, run_on_hosts
from dask_gpu_ml.neighbors import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from tests.clusters import own_cluster

RNG = np.random.default_rng(0)
X = RNG.standard_normal((600, 12)) + 3
Y = np.exp(X[:, :3].sum(axis=1) / 9 + RNG.standard_normal(600) / 9)
LABELS = np.digitize(Y, np.quantile(Y, [0.3, 0.7])) * 2
WEIGHTS = RNG.random(600)

MODELS = [
    *(getattr(linear_model, name)() for name in ("LinearRegression", "Ridge", "RidgeCV", "LassoCV", "ElasticNetCV")),
    *(model(alpha=0.01) for model in (linear_model.Lasso, linear_model.ElasticNet)),
    *(getattr(linear_model, f"{name}Regressor")(tol=1e-10) for name in ("Poisson", "Gamma", "Tweedie")),
    linear_model.LogisticRegression(tol=1e-10, class_weight="balanced"),
    KNeighborsClassifier(weights="distance"),
    KNeighborsRegressor(metric="manhattan"),
]
FEW_MODELS = [MODELS[1], *MODELS[-3:]]


def name_of(model):
    return type(model).__name__


def inputs(model):
    y = LABELS if is_classifier(model) else Y
    return (X, y) if name_of(model).startswith("KN") else (X, y, WEIGHTS)


def on_cpu():
    return dask.config.set({"gpu-ml.device": "cpu"})


def expected_of(model):
    with on_cpu():
        return clone(model).fit(*inputs(model)).predict(X + 0.1)


def assert_on_gpu(found, expected):
    assert is_device_array(found)
    np.testing.assert_allclose(to_host(found), expected, rtol=1e-7, strict=True)


def device_backed(array, chunk=150):
    return da.from_array(array, (chunk, *array.shape[1:])).map_blocks(to_gpu, meta=to_gpu(array[:0]))


@contextlib.contextmanager
def at_most_downloaded(cupy, monkeypatch, items):
    """Only the stand-in's arrays can be watched, so on a GPU this checks nothing."""
    original = cupy.ndarray.get

    def get(array, **options):
        assert array.size <= items, f"an array of shape {array.shape} left the device"
        return original(array, **options)

    with monkeypatch.context() as patch:
        patch.setattr(cupy.ndarray, "get", get)
        yield


@pytest.mark.parametrize("model", MODELS, ids=name_of)
def test_cupy_in_gives_cupy_out(cupy, monkeypatch, model):
    data = list(map(cupy.asarray, inputs(model)))
    with at_most_downloaded(cupy, monkeypatch, X.size // 4):
        fitted = clone(model).fit(*data)
        found = fitted.predict(data[0] + 0.1)
    expected = expected_of(model)
    assert_on_gpu(found, expected)
    np.testing.assert_allclose(fitted.predict(X + 0.1), expected, rtol=1e-7, strict=True)
    assert fitted.score(*data) == pytest.approx(fitted.score(*inputs(model)))
    np.testing.assert_equal(list(map(to_host, data)), list(inputs(model)))


@pytest.mark.parametrize("model", FEW_MODELS, ids=name_of)
@pytest.mark.parametrize("setting", ["cuda", "cpu"])
def test_inputs_may_be_on_either_side_whichever_computes(cupy, model, setting):
    features, *rest = inputs(model)
    with dask.config.set({"gpu-ml.device": setting}):
        for data in ((cupy.asarray(np.asfortranarray(features)), *rest), (features, *map(cupy.asarray, rest))):
            assert_on_gpu(clone(model).fit(*data).predict(cupy.asarray(X + 0.1)), expected_of(model))


@pytest.mark.parametrize("model", FEW_MODELS, ids=name_of)
def test_device_backed_dask_arrays(anywhere, model):
    data = dask.persist(*map(device_backed, inputs(model)))
    found = clone(model).fit(*data).predict(data[0] + 0.1)
    assert is_device_array(found._meta)
    assert_on_gpu(found.compute(), expected_of(model))


def test_every_search_on_device_data(cupy, anywhere):
    with on_cpu():
        cpu = NearestNeighbors(radius=3.0).fit(X)
        expected = cpu.kneighbors(), cpu.kneighbors(include_self=True), cpu.kneighbors(X[:50] + 1)
        within, graph = cpu.radius_neighbors(X[:50]), cpu.kneighbors_graph(X[:50], mode="distance")
    model = NearestNeighbors(radius=3.0).fit(device_backed(X[:400])).partial_fit(device_backed(X[400:]))
    found = model.kneighbors(), model.kneighbors(include_self=True), model.kneighbors(cupy.asarray(X[:50] + 1))
    for ours, theirs in zip(dask.compute(*found), expected, strict=True):
        assert all(map(is_device_array, ours))
        np.testing.assert_equal(tuple(map(to_host, ours)), theirs)
    for ours, theirs in zip(model.radius_neighbors(cupy.asarray(X[:50])), within, strict=True):
        np.testing.assert_equal(list(map(to_host, ours)), list(theirs))
    assert (model.kneighbors_graph(cupy.asarray(X[:50]), mode="distance") != graph).nnz == 0


@pytest.mark.parametrize("model", FEW_MODELS, ids=name_of)
def test_a_model_fitted_on_device_data_is_saved_and_pickled(cupy, model, tmp_path):
    fitted = clone(model).fit(*map(cupy.asarray, inputs(model)))
    save(fitted, tmp_path / "model")
    for copy in (load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        with on_cpu():
            np.testing.assert_allclose(copy.predict(X + 0.1), expected_of(model), rtol=1e-7)


@pytest.mark.parametrize("model", FEW_MODELS, ids=name_of)
def test_bad_device_data_is_named(cupy, model):
    data = list(map(cupy.asarray, inputs(model)))
    data[0][77, 5] = np.nan
    with pytest.raises(ValueError, match="NaN in column 5, row 77"):
        clone(model).fit(*data)


@pytest.mark.parametrize("protocol", [("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)])
def test_other_libraries_arrays_are_used_where_they_lie(cupy, protocol):
    array = cupy.asarray(X)
    foreign = type("Foreign", (), {name: getattr(array, name) for name in protocol})()
    assert Shards.from_data(foreign).collect().data.ptr == array.data.ptr
    assert_on_gpu(linear_model.Ridge().fit(foreign, Y).predict(foreign), linear_model.Ridge().fit(X, Y).predict(X))


def test_shards_feeds_metrics_and_predictors_keep_device_data(cupy, tmp_path):
    shards = Shards.from_data({"x": cupy.asarray(X), "y": cupy.asarray(Y)}, n_shards=4)
    assert_on_gpu(shards.repartition(3).take([5, 400, 2])["x"].collect(), X[[5, 400, 2]])
    assert_on_gpu(shards.filter(cupy.asarray(Y > 3))["y"].collect(), Y[Y > 3])
    assert sum(map(len, shards.split([0.5, 0.5], seed=0))) == len(X)
    assert_on_gpu(cupy.sort(cupy.concatenate([batch["y"] for batch in Feed(shards, 64, shuffle=True)])), np.sort(Y))
    model = linear_model.Ridge().fit(shards["x"], shards["y"])
    assert_on_gpu(model.predict(shards["x"]).collect(), model.predict(X))
    assert_on_gpu(Predictor(model).predict(cupy.asarray(X)), model.predict(X))
    for metric in (metrics.roc_auc_score, metrics.mean_squared_error):
        assert metric(cupy.asarray(Y > 3), cupy.asarray(X[:, 0])) == pytest.approx(metric(Y > 3, X[:, 0]))
    shards.write(tmp_path / "out")


@pytest.mark.parametrize("model", [linear_model.Ridge(), linear_model.LogisticRegression()], ids=name_of)
def test_a_linear_model_streams_host_data_through_a_small_gpu(small_gpu, model):
    features = np.random.default_rng(0).standard_normal((40_000, 30))
    y = features[:, 0] > features[:, 1] ** 2
    with on_cpu():
        expected = clone(model).set_params(tol=1e-10).fit(features, y).coef_
    with small_gpu(features.nbytes // 2):
        np.testing.assert_allclose(clone(model).set_params(tol=1e-10).fit(features, y).coef_, expected, atol=1e-7)


def test_blocks_go_up_in_order_and_errors_come_through(cupy):
    large = np.random.default_rng(0).random((1 << 20, 9))
    for array in (large, large[::-1, 1:], np.asfortranarray(large)):
        assert np.array_equal(to_host(to_gpu(array)), array)
    totals = [block.sum() for block in overlapped(to_gpu, np.array_split(large, 9))]
    np.testing.assert_allclose(list(map(float, totals)), [block.sum() for block in np.array_split(large, 9)])
    with pytest.raises(ValueError, match="Unsupported dtype"):
        list(overlapped(to_gpu, [X, X.astype(object)]))


def test_dask_cuda_would_spill_a_segment_and_get_it_back(cupy):
    model = KNeighborsClassifier().fit(cupy.asarray(X), LABELS)
    (segment,) = compute(model._index.segments())
    assert hasattr(segment, "__cuda_array_interface__")
    assert dask.sizeof.sizeof(segment) > X.nbytes
    back = deserialize(*serialize(segment, serializers=("dask", "pickle"), on_error="raise"))
    limits = np.full(9, np.inf)
    np.testing.assert_equal(back.searcher.nearest(X[:9], 3, limits), segment.searcher.nearest(X[:9], 3, limits))


def gpus_of(parts):
    return [part.device.pci_bus_id for part in parts]


def gpu_in_use(rows):
    return np.full(len(rows), current_gpu())


def persisted_evenly(client, array):
    workers, edges = sorted(client.nthreads()), [0, 400, 600]
    futures = [
        client.submit(to_gpu, array[start:stop], workers=[worker], pure=False)
        for worker, start, stop in zip(workers, edges, edges[1:], strict=False)
    ]
    wait(futures)
    shapes = [(n, *array.shape[1:]) for n in np.diff(edges).tolist()]
    blocks = (da.from_delayed(f, shape, meta=to_gpu(array[:0])) for f, shape in zip(futures, shapes, strict=True))
    return da.concatenate(list(blocks)).persist()


def test_the_exec_node_opens_the_other_workers_memory(client):
    data = persisted_evenly(client, X)
    before = client.run(handle_counts)
    assert run_on_hosts(gpus_of, data) == [[current_gpu()] * 2]
    assert {worker.device for worker in locate(data).workers} == {"cuda"}
    after = client.run(handle_counts)
    grown = [sum(after[w][event] - before[w][event] for w in after) for event in ("opened", "refused")]
    assert grown == [1, 0]


def see_only(order):
    os.environ["CUDA_VISIBLE_DEVICES"] = order


@pytest.mark.parametrize("orders", [("0,1", "1,0"), ("0", "1")], ids=["as dask-cuda", "hidden from each other"])
def test_two_gpus_on_one_host(cupy, orders, caplog):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")

    expected = list(map(expected_of, FEW_MODELS))
    with own_cluster() as client, dask.config.set({"gpu-ml.placement": "host"}), caplog.at_level("WARNING"):
        for worker, order in zip(sorted(client.nthreads()), orders, strict=True):
            client.run(see_only, order, workers=[worker])
        features = persisted_evenly(client, X)
        parts = PerPart("gpu", gpu_in_use).eagerly(from_collections([features])[0])
        assert len({part[0] for part in compute(parts)}) == len(orders[0].split(","))
        for model, theirs in zip(FEW_MODELS, expected, strict=True):
            fitted = clone(model).fit(features, *(persisted_evenly(client, each) for each in inputs(model)[1:]))
            assert_on_gpu(fitted.predict(features + 0.1).compute(), theirs)
    assert ("as copies" in caplog.text) == (orders[0] == "0")


CLIENT = """
import sys
import dask.array as da, numpy as np
from distributed import Client
from dask_gpu_ml.linear_model import Ridge
from dask_gpu_ml.locality import locate
from dask_gpu_ml.neighbors import KNeighborsRegressor

with Client(sys.argv[1]):
    X = da.random.default_rng(0).random((400, 12), chunks=(100, 12)).persist()
    assert {worker.device for worker in locate(X).workers} == {"cuda"}
    for model in (Ridge(1e-9), KNeighborsRegressor(1)):
        np.testing.assert_allclose(model.fit(X, X[:, 0]).predict(X).compute(), X[:, 0].compute(), atol=1e-6)
    assert model.kneighbors()[1].compute().shape == (400, 1)
"""


def test_a_client_needs_no_gpu(client):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}  # nor the stand-in
    done = subprocess.run([sys.executable, "-c", CLIENT, client.scheduler.address], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
