"""Decoding of text files."""

import sys
from pathlib import Path

from asctool.errors import AsctoolError, logger
from asctool.files.sources import STDIN


def decode_text(content: bytes, origin: object, quiet: bool = False) -> str:
    """Decode `content` as UTF-8, UTF-16 or Windows-1252. `origin` is the file name for messages.

    Windows-1252 cannot be distinguished from other legacy encodings, so it causes a warning unless `quiet` is set.
    """
    from charset_normalizer import from_bytes

    # `threshold=10` disables the check for garbled text, which rejects columns of names and numbers.
    matches = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10, steps=1)
    # Prefer UTF-8: the library ranks by similarity to prose, and would decode a single Greek letter as two Latin ones.
    best_match = next((match for match in matches if match.encoding == "utf_8"), matches.best())
    if best_match is None or "\0" in (text := str(best_match)):
        raise AsctoolError(f"{origin}: is not text, Parquet or a workbook; check the path, and save text as UTF-8")
    if best_match.encoding == "cp1252" and not quiet:
        logger.warning(
            f"{origin}: is not UTF-8, and is read as Windows-1252. If it has another encoding, save it as UTF-8."
        )
    return text


def read_file_list(path: Path) -> list[str]:
    """Read a text file with one path per line, or standard input if `path` is `-`."""
    content = sys.stdin.buffer.read() if str(path) == STDIN else path.read_bytes()
    return [line for line in decode_text(content, path).replace("\r", "\n").split("\n") if line.strip()]
