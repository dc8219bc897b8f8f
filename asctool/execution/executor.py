"""Runs tasks on threads, in processes or on a Dask cluster, and returns their results in order."""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from asctool.errors import UsageError
from asctool.execution.cluster import ClusterTask, connect_to_cluster
from asctool.execution.processes import WorkerProcesses

SubmitFunction = Callable[..., Future[Any] | ClusterTask]
"""Schedules `function(item)`, called as `submit(function, item)`."""

_PENDING_TASKS_PER_WORKER = 4
_M_TRIM_THRESHOLD = -1  # Parameters of glibc's mallopt.
_M_MMAP_THRESHOLD = -3
_thread_state = threading.local()
_progress_bar_lock = threading.RLock()


def count_available_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return os.process_cpu_count() or 1


def configure_allocator(megabytes: int) -> None:
    """Make glibc reuse freed blocks of up to `megabytes`. Otherwise, page faults take a third of the run time."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_TRIM_THRESHOLD, megabytes << 20)
        mallopt(_M_MMAP_THRESHOLD, megabytes << 20)


def raise_if_cancelled() -> None:
    """Raise KeyboardInterrupt if this thread's pool is stopping. Ctrl-C itself reaches only the main thread."""
    cancel_event = getattr(_thread_state, "cancel_event", None)
    if cancel_event is not None and cancel_event.is_set():
        raise KeyboardInterrupt


def create_progress_bar(total: int | None, unit: str) -> Any:
    """Return a tqdm progress bar on standard error, which is disabled unless that is a terminal."""
    from tqdm import tqdm

    # The default lock starts a resource tracker process, which warns about a leak if this process is killed.
    tqdm.set_lock(_progress_bar_lock)
    return tqdm(total=total, unit=unit, disable=None, leave=False, smoothing=0.05)


@dataclass(frozen=True)
class Executor:
    """Runs tasks on `jobs` local workers (default: one per core), or on the Dask scheduler at the address `cluster`."""

    jobs: int | None = None
    cluster: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise UsageError(f"--jobs must be at least 1, but is {self.jobs}")

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        use_processes: bool = False,
        get_task_name: Callable[[Item], str] = lambda _: "a task",
    ) -> Iterator[Result]:
        """Yield `function(item)` for each of `items`, in order. Local workers are threads unless `use_processes`.

        Only a few items per worker are pending at a time, so memory does not grow with the number of items.
        `get_task_name` identifies an item in the error message if its Dask workers die.
        """
        from threadpoolctl import threadpool_limits

        jobs = self.jobs or count_available_cores()
        with threadpool_limits(1, "blas"):
            if self.cluster is None and jobs == 1:
                yield from map(function, items)
                return
            pool = (
                _connect_to_dask(self.cluster, get_task_name)
                if self.cluster
                else _start_local_pool(jobs, use_processes)
            )
            with pool as (submit, worker_count):
                pending: deque[Future[Result] | ClusterTask] = deque()
                for item in items:
                    pending.append(submit(function, item))
                    while pending and (pending[0].done() or len(pending) >= worker_count * _PENDING_TASKS_PER_WORKER):
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()


@cache
def _set_up_worker() -> None:
    """Configure a worker process like the main process. This runs once per process."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1, "blas")  # BLAS rounds differently with more threads.
    configure_allocator(32)


def _run_in_worker[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    _set_up_worker()
    return function(item)


@contextmanager
def _start_local_pool(jobs: int, use_processes: bool) -> Iterator[tuple[SubmitFunction, int]]:
    """Start a pool of `jobs` threads, optionally with one process each. Yield its submit function and its size."""
    cancel_event = threading.Event()
    pool = ThreadPoolExecutor(jobs, initializer=lambda: setattr(_thread_state, "cancel_event", cancel_event))
    with closing(WorkerProcesses()) as processes, ExitStack() as cleanup:  # The callbacks run in reverse order.
        cleanup.callback(pool.shutdown, cancel_futures=True)
        cleanup.callback(processes.kill)
        cleanup.callback(cancel_event.set)
        yield partial(pool.submit, processes.call, _run_in_worker) if use_processes else pool.submit, jobs


@contextmanager
def _connect_to_dask(address: str, get_task_name: Callable[[Any], str]) -> Iterator[tuple[SubmitFunction, int]]:
    """Connect to the Dask scheduler at `address`. Yield its submit function and the expected worker count."""
    with connect_to_cluster(address) as cluster:

        def submit(function: Callable[[Any], Any], item: object) -> ClusterTask:
            return cluster.submit(get_task_name(item), _run_in_worker, function, item)

        # Workers may join later, as they do on SLURM, so the queue is sized for at least 64.
        yield submit, max(64, cluster.count_threads())


def batch_by_size[Item](
    items: Iterable[Item], get_size: Callable[[Item], int], target_size: int, max_count: int = sys.maxsize
) -> Iterator[list[Item]]:
    """Yield `items` in lists. A list ends when its total size reaches `target_size`, or its length `max_count`."""
    batch = []
    total_size = 0
    for item in items:
        batch.append(item)
        total_size += get_size(item)
        if total_size >= target_size or len(batch) >= max_count:
            yield batch
            batch = []
            total_size = 0
    if batch:
        yield batch


def map_in_parallel[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Apply `function` to `items` in order, with one thread per core. A single item runs on the calling thread."""
    remaining = iter(items)
    head = list(islice(remaining, 2))
    return Executor().map(function, chain(head, remaining)) if len(head) > 1 else map(function, head)
