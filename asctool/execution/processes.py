"""One subprocess per worker thread, for tasks that spend their time in Python code and therefore hold the GIL.

`multiprocessing` is unsuitable: it either runs the calling script again in each process or forks a process that has
threads, and its workers outlive a parent that is killed. These workers exit when their input pipe closes.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asctool.errors import AsctoolError


class WorkerProcesses:
    """The worker processes of a thread pool. Each is started by its thread's first call."""

    def __init__(self) -> None:
        self._process_by_thread: dict[int, subprocess.Popen[bytes]] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Return `function(*arguments)`, computed in the calling thread's process. Exceptions are raised here."""
        process = self._get_process()
        assert process.stdin and process.stdout
        try:
            pickle.dump((function, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except OSError, EOFError, pickle.UnpicklingError:
            raise AsctoolError(
                f"a worker process exited with code {process.wait()}, possibly because memory ran out; lower --jobs"
            ) from None
        if error:
            raise error
        return result

    def _get_process(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise KeyboardInterrupt
            if (thread_id := threading.get_ident()) not in self._process_by_thread:
                self._process_by_thread[thread_id] = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,  # Only the parent handles Ctrl-C.
                )
            return self._process_by_thread[thread_id]

    def kill(self) -> None:
        """Kill all worker processes, which also unblocks the threads that wait for their results."""
        with self._lock:
            self._is_closed = True
        for process in self._process_by_thread.values():
            process.kill()

    def close(self) -> None:
        """Close the pipes and wait for each worker process. Call only after all threads have stopped."""
        for process in self._process_by_thread.values():
            with suppress(BrokenPipeError), process:
                pass


def _serve_requests() -> None:
    """Execute the pickled calls on standard input until it closes. Reply with pickled (result, exception) pairs."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # `start_new_session` has no effect on Windows.
    reply_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Text that a library prints must not corrupt the replies.
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                reply = function(*arguments), None
            except Exception as error:
                error.add_note(traceback.format_exc())
                reply = None, error  # type: ignore[assignment]
            pickle.dump(reply, reply_pipe, pickle.HIGHEST_PROTOCOL)
            reply_pipe.flush()
    os._exit(0)  # A normal exit would try to flush the closed pipe.


if __name__ == "__main__":
    _serve_requests()
