"""Running tasks on dask.distributed. Workers compute; only the driver writes."""

import itertools
import logging
import os
import queue
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from counterprobe.errors import InputError, RunError, say
from counterprobe.models.overriding import own_precision
from counterprobe.runs.results import Result
from counterprobe.runs.work import Executor, Worker, in_this_process

# Enough to keep a worker busy while the driver stores its last result.
_TASKS_PER_WORKER = 3
_SECONDS_BETWEEN_LOOKS = 2
_PATIENCE = "5 minutes"
_SECONDS_PAUSED = 20
_LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
# With no dashboard to read them, these samplers only take CPU time from the workers.
_QUIET = {"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "500ms"}

_started: dict[str, Worker] = {}
# A model with hooks on it cannot serve two threads of one worker.
_ONE_AT_A_TIME = threading.Lock()


@contextmanager
def executor_for(workers: int | None, scheduler: Any) -> Iterator[Executor]:
    """This process, `workers` local processes, or the cluster behind an address or `Client`.

    Several runs share one cluster if each is given this function's executor as its `scheduler`.
    """
    if callable(scheduler):
        yield scheduler
        return
    if workers is not None and scheduler is not None:
        raise InputError("Give --workers for a local cluster or --scheduler, not both.")
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, not {workers}.")
    if workers is None and scheduler is None:
        yield in_this_process
        return
    try:
        import distributed
    except ImportError:
        raise InputError(
            "--workers and --scheduler need Dask. In the counterprobe checkout, run "
            'pip install ".[cluster]".'
        ) from None
    with ExitStack() as stack:
        clusters = [_Cluster(scheduler)] if isinstance(scheduler, distributed.Client) else []

        def on_cluster(start: Callable[[], Worker], payloads: Sequence[Any]) -> Iterator[Result]:
            # Connected on first need, so that repeating a finished run starts nothing.
            if not clusters:
                target = stack.enter_context(_local_cluster(workers)) if workers else scheduler
                clusters.append(_Cluster(stack.enter_context(_connect(target))))
            return clusters[0](start, payloads)

        yield on_cluster


def _connect(target: Any) -> Any:
    import distributed

    try:
        return distributed.Client(target, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {target} ({error}). Check the address, as in "
            "tcp://HOST:8786."
        ) from None


@contextmanager
def _local_cluster(workers: int) -> Iterator[Any]:
    import dask
    import distributed
    from dask.system import CPU_COUNT
    from distributed.diagnostics import nvml

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible is not None else range(nvml.device_get_count())

    def worker(index: int) -> dict[str, Any]:
        env = {"CUDA_VISIBLE_DEVICES": _share_of(gpus, index, workers)} if gpus else {}
        # A model is not data that Dask could spill, so its memory limit would only kill workers.
        options = {"nthreads": 1, "memory_limit": 0, "env": env, "silence_logs": logging.CRITICAL}
        return {"cls": distributed.Nanny, "options": options | _LOOPBACK}

    threads = {
        f"distributed.nanny.pre-spawn-environ.{library}_NUM_THREADS": max(1, CPU_COUNT // workers)
        for library in ("OMP", "MKL")
    }
    # Dask passes thread counts on through this process's own environment, and leaves them there.
    with ExitStack() as stack, dask.config.set(threads | _QUIET):
        stack.callback(os.environ.update, dict(os.environ))
        stack.callback(os.environ.clear)
        try:
            cluster = distributed.SpecCluster(
                scheduler={"cls": distributed.Scheduler, "options": _LOOPBACK | {"port": 0}},
                workers={str(index): worker(index) for index in range(workers)},
                silence_logs=logging.CRITICAL,
            )
        except RuntimeError as error:
            raise RunError(
                f"A worker process ended as it started (Dask says: {error}) Each worker imports "
                "your script, so it must be a file, with its run under `if __name__ == "
                '"__main__":`. Otherwise free some memory, or use fewer workers.'
            ) from error
        with cluster:
            yield cluster


def _share_of(gpus: Sequence[object], index: int, workers: int) -> str:
    """An even share, so that --device-map can spread a model. Too few GPUs are taken in turn."""
    each = max(1, len(gpus) // workers)
    first = index * each % len(gpus)
    return ",".join(map(str, gpus[first : first + each]))


class _Cluster:
    """An `Executor` on a connected client."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._last_worker_seen: float | None = None
        self._said_so = False
        self._paused_since: float | None = None

    def __call__(self, start: Callable[[], Worker], payloads: Sequence[Any]) -> Iterator[Result]:
        import distributed

        client, token = self._client, uuid.uuid4().hex
        shared = client.submit(_Sealed(start).open, pure=False)
        # A worker may come and go between two looks.
        shared.add_done_callback(self._saw_a_worker)
        waiting, running = iter(payloads), dict[Any, Any]()
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def submit(payload: Any) -> None:
            future = client.submit(_do_task, token, shared, _Sealed(payload), pure=False)
            running[future] = payload
            future.add_done_callback(finished.put)

        def top_up() -> None:
            room = _TASKS_PER_WORKER * max(1, self._count_workers()) - len(running)
            for payload in itertools.islice(waiting, max(room, 0)):
                submit(payload)

        try:
            top_up()
            while running:
                try:
                    future = finished.get(timeout=_SECONDS_BETWEEN_LOOKS)
                except queue.Empty:
                    top_up()
                    self._require_workers()
                    stuck = self._tasks_of_paused_workers()
                    for future in [future for future in running if future.key in stuck]:
                        submit(running.pop(future))
                        future.release()
                    continue
                if future not in running:
                    continue
                results = future.result()
                del running[future]
                future.release()
                top_up()
                yield from results
        except (
            distributed.KilledWorker,
            distributed.client.FutureCancelledError,
            distributed.comm.CommClosedError,
        ) as error:
            raise RunError(
                f"The cluster lost a task ({error}). Check the workers' memory and logs, then "
                "repeat the command. Finished work is kept."
            ) from None
        except distributed.scheduler.NoWorkerError as error:
            raise _no_workers(f"{error.timeout:g} s") from None
        finally:
            # Or the user's cluster would go on with tasks whose results nobody stores.
            for future in running:
                future.release()

    def _count_workers(self) -> int:
        if count := len(self._client.nthreads()):
            self._saw_a_worker()
        return count

    def _saw_a_worker(self, *_: Any) -> None:
        self._last_worker_seen = time.monotonic()

    def _tasks_of_paused_workers(self) -> set[Any]:
        """Dask pauses a worker whose memory is nearly full. It cannot spill a model to go on."""
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        paused = [
            address
            for address, worker in workers.items()
            if worker["status"] == "paused"
            and not worker["metrics"]["task_counts"].get("executing")
        ]
        if not paused or len(paused) < len(workers):
            self._paused_since = None
            return set().union(*self._client.processing(paused).values()) if paused else set()
        self._paused_since = self._paused_since or time.monotonic()
        if time.monotonic() - self._paused_since > _SECONDS_PAUSED:
            raise RunError(
                "Dask has paused every worker, because its memory is nearly full. Start workers "
                "with more memory, or with --memory-limit 0, and repeat the command. Finished "
                "work is kept."
            )
        return set()

    def _require_workers(self) -> None:
        """The first worker may wait in a queue for hours. The last one's end is the run's."""
        import dask

        if self._count_workers():
            return
        if self._last_worker_seen is None:
            if not self._said_so:
                say("Waiting for the cluster's first worker.", aside=True)
            self._said_so = True
            return
        patience = dask.config.get("distributed.scheduler.no-workers-timeout", None) or _PATIENCE
        if time.monotonic() - self._last_worker_seen > dask.utils.parse_timedelta(patience):
            raise _no_workers(patience)


def _no_workers(duration: str) -> RunError:
    return RunError(
        f"The cluster has had no worker for {duration}; their walltime may have ended, or they "
        "failed to start. Check their logs, start new workers and repeat the command. Finished "
        "work is kept."
    )


class _Sealed:
    """Keeps Dask from searching a value for task keys and rebuilding its dataclasses."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def open(self) -> Any:
        return self._value


def _do_task(token: str, start: Callable[[], Worker], payload: _Sealed) -> list[Result]:
    with _ONE_AT_A_TIME:
        if token not in _started:
            # The model of an earlier run makes way.
            _started.clear()
            _use_the_threads_given()
            _started[token] = start()
        with own_precision():
            return list(_started[token](payload.open()))


def _use_the_threads_given() -> None:
    """Dask sets MKL_NUM_THREADS to 1, which torch obeys before a job's own OMP_NUM_THREADS."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and int(threads) > 1 and os.environ.get("MKL_NUM_THREADS") == "1":
        os.environ["MKL_NUM_THREADS"] = threads
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(int(threads))
