"""What workers are given, and what happens when they differ or end."""

import os
import sys
import time
from types import SimpleNamespace

import dask
import pyarrow as pa
import pytest
import torch
from distributed import Client, LocalCluster, Status, get_worker

from counterprobe import InputError, RunError
from counterprobe.models.devices import resolve_device
from counterprobe.runs import SAMPLES, Result, Task, Work, cluster
from counterprobe.runs.work import in_this_process


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [("0123", ["0,1", "2,3"]), ("45", ["4,5"]), ("012", ["0", "1"]), ("01", ["0", "1", "0"])],
)
def test_workers_share_the_gpus_evenly(gpus, expected):
    assert [cluster._share_of(gpus, i, len(expected)) for i in range(len(expected))] == expected


def test_a_worker_uses_the_threads_of_its_job(monkeypatch):
    asked = []
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.setenv("MKL_NUM_THREADS", "1")
    cluster._do_task("threads", lambda: list, cluster._Sealed([]))
    assert (asked, os.environ["MKL_NUM_THREADS"]) == ([8], "8")


def threads_cluster(workers):
    local = {"processes": False, "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(host="127.0.0.1", n_workers=workers, **local)


def test_a_run_ends_when_its_last_worker_has(monkeypatch):
    monkeypatch.setattr(cluster, "_SECONDS_BETWEEN_LOOKS", 0.05)
    with (
        threads_cluster(1) as workers,
        Client(workers) as client,
        cluster.executor_for(None, client) as executor,
        dask.config.set({"distributed.scheduler.no-workers-timeout": "300 ms"}),
    ):
        assert list(executor(lambda: lambda key: [Result(key)], [3])) == [Result(3)]
        workers.scale(0)
        workers.sync(workers._correct_state)
        with pytest.raises(RunError, match="no worker for 300 ms; their walltime"):
            list(executor(lambda: lambda key: [Result(key)], [4]))


def test_a_worker_that_is_never_counted_still_ends_the_wait_for_the_first(monkeypatch):
    monkeypatch.setattr(cluster, "_SECONDS_BETWEEN_LOOKS", 0.05)
    monkeypatch.setattr(cluster, "_PATIENCE", "100 ms")
    with (
        threads_cluster(1) as workers,
        Client(workers) as client,
        cluster.executor_for(None, client) as executor,
    ):
        monkeypatch.setattr(client, "nthreads", dict)
        with pytest.raises(RunError, match="no worker for 100 ms"):
            list(executor(lambda: lambda _: time.sleep(1) or [], [1]))


@pytest.mark.parametrize("count", [1, 2])
def test_a_paused_worker_hands_on_its_tasks_or_ends_the_run(monkeypatch, count):
    def pause_the_first(key):
        worker = get_worker()
        if worker.name == 0:
            worker.loop.add_callback(setattr, worker, "status", Status.paused)
            time.sleep(0.05)
        return [Result(key)]

    monkeypatch.setattr(cluster, "_SECONDS_BETWEEN_LOOKS", 0.05)
    monkeypatch.setattr(cluster, "_SECONDS_PAUSED", 0.2)
    # Dask would find the memory free, and end the pause.
    lasting = {
        "distributed.worker.memory.pause": False,
        "distributed.scheduler.work-stealing": False,
    }
    with (
        dask.config.set(lasting),
        threads_cluster(count) as workers,
        Client(workers) as client,
        cluster.executor_for(None, client) as executor,
    ):
        results = executor(lambda: pause_the_first, range(8))
        if count == 1:
            with pytest.raises(RunError, match="paused every worker"):
                list(results)
        else:
            assert sorted(result.key for result in results) == list(range(8))
            assert workers.workers[0].status == Status.paused


def test_a_scheduler_that_gives_up_on_its_first_worker_is_explained():
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "100 ms"}),
        threads_cluster(0) as workers,
        cluster.executor_for(None, workers.scheduler_address) as executor,
        pytest.raises(RunError, match=r"no worker for 0\.1 s.*failed to start"),
    ):
        list(executor(lambda: list, [[]]))


def test_a_local_worker_that_dies_as_it_starts_is_explained(tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text("raise SystemExit(3)")
    main = SimpleNamespace(__file__=str(script), __spec__=None)
    monkeypatch.setitem(sys.modules, "__main__", main)
    with cluster.executor_for(1, None) as executor, pytest.raises(RunError, match="__main__"):
        executor(lambda: list, [[]])


def test_results_in_two_dtypes_are_never_mixed(tmp_path):
    def compute(task):
        yield Result(task[0], {"t": pa.table({"x": [1]})}, recorded={"dtype": task[1]})

    tasks = [Task([task[0]], task) for task in enumerate(["bfloat16", "bfloat16", "float32"])]
    work = Work(tmp_path, {"recorded": {}}, in_this_process, show_progress=False, keep_going=True)
    with pytest.raises(RunError, match="all workers will use bfloat16"):
        work.map(SAMPLES, tasks, lambda: compute, label="")
    assert [result.key for result in work.results(SAMPLES)] == [0, 1]


def test_a_gpu_with_too_old_a_driver_does_not_stop_work_on_the_cpu(monkeypatch):
    from counterprobe.evidence.model.predictor import seeded_torch

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resolve_device("auto").type != "cuda"
    with seeded_torch(0, "weights"):
        torch.rand(1)
    with pytest.raises(InputError, match="driver"):
        resolve_device("cuda")
