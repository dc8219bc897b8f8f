"""A temporary file for Arrow tables that are too large to keep in memory together."""

import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from asctool.errors import AsctoolError


@dataclass(frozen=True)
class SpilledTable:
    """The location of a table in a `SpillFile`."""

    file: IO[bytes]
    offset: int
    byte_count: int
    row_count: int

    def read(self) -> pa.Table:
        """Map the table into memory. Only the pages that are accessed are loaded, until its last view is deleted."""
        mapping = mmap.mmap(self.file.fileno(), self.byte_count, access=mmap.ACCESS_READ, offset=self.offset)
        return pa.ipc.open_stream(pa.py_buffer(mapping)).read_all()


class SpillFile:
    """Stores tables in the Arrow IPC format. Several threads can append and read at the same time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()

    def append(self, table: pa.Table) -> SpilledTable:
        """Write `table`, and return its location."""
        with self._lock:
            padding = -self._file.tell() % mmap.ALLOCATIONGRANULARITY
            offset = self._file.seek(padding, os.SEEK_CUR)
            try:
                with pa.ipc.new_stream(self._file, table.schema) as writer:
                    writer.write_table(table)
                self._file.flush()
            except OSError as error:
                raise AsctoolError(
                    f"{tempfile.gettempdir()}: cannot hold a temporary copy of the table ({error.strerror}); "
                    "set TMPDIR to a directory with more free space"
                ) from None
            return SpilledTable(self._file, offset, self._file.tell() - offset, len(table))


@contextmanager
def create_spill_file() -> Iterator[SpillFile]:
    """Yield an empty `SpillFile`. The operating system deletes it when it is closed, even if the process is killed."""
    with tempfile.TemporaryFile(prefix="asctool-") as file:
        try:
            yield SpillFile(file)
        finally:
            with suppress(OSError):  # closing repeats a failed write, whose error `append` has already raised
                file.close()
