import logging
import os
import signal
import time
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest

from dask_gpu_ml import Shards
from dask_gpu_ml.device import handle_counts, resources
from dask_gpu_ml.locality import DataLostError, Reduction, iterate, reduce
from dask_gpu_ml.locality._placement import Tasks
from dask_gpu_ml.locality._tasks import Run
from tests.clusters import eventually, leftovers, own_cluster, received_keys, spread, task_keys


def total(run):
    return sum(part.sum() for part in run)


TOTAL = Reduction("total", total, sum)


def parts_of(array):
    return Shards.from_data(array).parts


def no_live_handles(client):
    return not any(counts["live"] for counts in client.run(handle_counts).values())


def in_chunks(values):
    return da.from_array(values, chunks=7_000)


@pytest.mark.parametrize(
    "prepare", [np.asarray, in_chunks, lambda x: in_chunks(x).persist(), lambda x: in_chunks(x).persist() + 0]
)
def test_every_route_gives_the_same_answer(anywhere, prepare):
    values = np.arange(200_000)
    assert reduce(parts_of(prepare(values)), TOTAL) == values.sum()


def test_no_part_moves_and_nothing_is_left(client, placement):
    X = spread(client, np.arange(1000.0), [100, 200, 300, 400])
    before, counts = task_keys(client), client.run(handle_counts)
    threads = reduce(parts_of(X), Reduction("threads", lambda run: resources().threads, max))
    assert threads == (2 if placement == "host" else 1)
    assert not received_keys(client) & set(parts_of(X).futures)
    opened = sum(now["opened"] - counts[worker]["opened"] for worker, now in client.run(handle_counts).items())
    assert opened == (placement == "host")
    eventually(lambda: task_keys(client) <= before and no_live_handles(client))


def test_an_error_keeps_its_type_and_leaves_nothing(client, placement):
    X = spread(client, np.arange(10.0), [5, 5])
    before = task_keys(client)
    with pytest.raises(ZeroDivisionError) as held:
        reduce(parts_of(X), Reduction("fail", lambda run: [len(part) // 0 for part in run], sum))
    eventually(lambda: task_keys(client) <= before and no_live_handles(client))
    assert not [each for each in leftovers(client) if "memfd" in str(each)]
    assert held.traceback


def test_a_solver_runs_whole_on_the_only_exec_node(client, placement):
    def solver(one_pass):
        return os.getpid(), [one_pass(TOTAL) for _ in range(3)]

    pid, totals = iterate(parts_of(spread(client, np.arange(10), [5, 5])), solver, "solve")
    assert totals == [45] * 3
    assert (pid == os.getpid()) == (placement == "worker")


def combining_tree(hosts, workers, runs_each=1, turn=0):
    """Which worker takes a result from which, and the worker that finishes."""
    names = [(f"{host}:{worker}", f"{host}:1") for host in range(hosts) for worker in range(workers)]
    runs = [Run((i,), (), worker, exec_node) for i, (worker, exec_node) in enumerate(names * runs_each)]
    tasks = Tasks("job", "cpu")
    last = tasks.scan_and_combine(runs, len, sum, int, turn=turn)
    assert max(len(task.dependencies) for task in tasks.graph.values()) <= 8
    pins = tasks.parts([last]).pins
    edges = [(pins[key], pins[source]) for key, task in tasks.graph.items() for source in task.dependencies]
    return [(taker, giver) for taker, giver in edges if taker != giver], pins[last]


def test_results_combine_within_hosts_first_and_exec_nodes_take_turns_to_finish():
    edges, last = combining_tree(20, 20)
    crossings = [(a, b) for a, b in edges if a.split(":")[0] != b.split(":")[0]]
    assert len(crossings) == 19
    assert all(worker.endswith(":1") for edge in crossings for worker in edge)
    assert (last, combining_tree(20, 20, turn=23)[1]) == ("0:1", "3:1")
    assert [combining_tree(1, 3, turn=turn)[1] for turn in range(4)] == ["0:1", "0:0", "0:2", "0:1"]


@pytest.mark.parametrize(("hosts", "workers", "runs_each"), [(1, 16, 1), (1, 16, 20), (4, 4, 3), (32, 8, 2)])
def test_each_worker_sends_one_result_and_none_hears_from_all(hosts, workers, runs_each):
    edges, _ = combining_tree(hosts, workers, runs_each)
    assert len(edges) == hosts * workers - 1
    assert max(Counter(taker for taker, _ in edges).values()) <= (8 if hosts < 8 else 17)


def test_parts_are_copied_where_a_handle_cannot_be_opened(caplog):
    with own_cluster() as client, dask.config.set({"gpu-ml.placement": "host"}):
        client.run(lambda: delattr(os, "memfd_create"))  # as on macOS
        X = spread(client, np.arange(10.0), [5, 5])
        with caplog.at_level(logging.WARNING, "dask_gpu_ml"):
            assert reduce(parts_of(X), TOTAL) == 45
        assert "as copies" in caplog.text
        eventually(lambda: no_live_handles(client))


def test_a_worker_killed_after_the_data_is_located(tmp_path):
    def kill_once(run):
        try:
            (tmp_path / "killed").touch(exist_ok=False)
        except FileExistsError:
            return total(run)
        os.kill(os.getpid(), signal.SIGKILL)

    job = Reduction("total", kill_once, sum)
    with own_cluster(4) as client:
        for placement in ("worker", "host"):
            with dask.config.set({"gpu-ml.placement": placement}):
                assert reduce(parts_of(da.arange(100, chunks=10).persist()), job) == 4950
            (tmp_path / "killed").unlink()
        with pytest.raises(DataLostError, match="scattered"):
            reduce(parts_of(spread(client, np.arange(10), [5, 5])), job)


def test_progress_is_shown_on_request_for_a_step_that_takes_a_while(anywhere, capsys):
    with dask.config.set({"gpu-ml.progress": True}):
        assert reduce(parts_of(da.arange(100, chunks=10)), TOTAL) == 4950
        capsys.readouterr()
        assert reduce(parts_of(da.arange(100, chunks=50)), TOTAL) == 4950
        assert not capsys.readouterr().err
        slow = Reduction("slow", total, sum, lambda result: time.sleep(1.1) or result)
        assert reduce(parts_of(da.arange(100, chunks=10)), slow) == 4950
    assert "slow: 100%" in capsys.readouterr().err
