"""Submits tasks to a Dask scheduler, and converts the cluster's failures into one-line messages."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from asctool.errors import AsctoolError, logger

_CONNECT_TIMEOUT_S = 10
_RESPONSE_TIMEOUT_S = 120
_POLL_INTERVAL_S = 2


class Cluster:
    """A connection to the Dask scheduler at `address`."""

    def __init__(self, address: str, client: Any) -> None:
        self.address = address
        self._client = client
        self._executor = client.get_executor(pure=False)
        self._has_workers = True

    def count_threads(self) -> int:
        """Return the total number of worker threads. Warn when it has become 0, because tasks then wait."""
        with self.translate_connection_errors():
            thread_count = int(sum(self._client.nthreads(callback_timeout=_RESPONSE_TIMEOUT_S).values()))
        if self._has_workers and not thread_count:
            logger.warning(f"{self.address}: the Dask scheduler has no workers; waiting until `dask worker` adds one.")
        self._has_workers = thread_count > 0
        return thread_count

    def submit(self, task_name: str, function: Callable[..., Any], *arguments: object) -> ClusterTask:
        """Schedule `function(*arguments)`. `task_name` identifies the task's input in error messages."""
        with self.translate_connection_errors():
            return ClusterTask(self, task_name, self._executor.submit(function, *arguments))

    @contextmanager
    def translate_connection_errors(self) -> Iterator[None]:
        """Raise AsctoolError if the block fails because the scheduler is unreachable."""
        try:
            yield
        except Exception as error:
            # A client that is not running raises various exceptions, including the base class.
            if self._client.status == "running" and not isinstance(error, CancelledError | OSError):
                raise
            raise AsctoolError(
                f"{self.address}: lost the connection to the Dask scheduler; restart it, and run the command again"
            ) from None


@dataclass(frozen=True)
class ClusterTask:
    """A submitted task, with the methods of `concurrent.futures.Future` that `Executor` calls."""

    cluster: Cluster
    name: str
    future: Future[Any]

    def done(self) -> bool:
        return self.future.done()

    def result(self) -> Any:
        """Wait for the task while checking the scheduler and its workers. Return its result, or raise its exception."""
        from distributed import KilledWorker

        while not wait([self.future], _POLL_INTERVAL_S).done:
            self.cluster.count_threads()
        with self.cluster.translate_connection_errors():
            error = self.future.exception()
        if isinstance(error, KilledWorker):
            raise AsctoolError(
                f"{self.name}: every Dask worker that received this task died, most recently "
                f"{error.last_worker.address}; check that worker's log, and raise its --memory-limit if memory ran out"
            )
        return self.future.result()


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Cluster]:
    """Connect to the Dask scheduler at `address` for the duration of the block."""
    try:
        from distributed import Client
        from distributed.utils import silence_logging_cmgr
    except ImportError:
        raise AsctoolError(
            "--cluster requires Dask; in asctool's source directory, run: pip install '.[cluster]'"
        ) from None
    with silence_logging_cmgr(logging.CRITICAL):  # Dask would also log each failure, with a traceback.
        try:
            client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
        except OSError, ValueError:
            raise AsctoolError(
                f"{address}: cannot connect to a Dask scheduler; start one with `dask scheduler`"
            ) from None
        with client:
            yield Cluster(address, client)
