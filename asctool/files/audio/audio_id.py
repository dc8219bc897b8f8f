"""The audio ID: a hash that identifies a file by its content, whatever its name and location."""

import xxhash

_BLOCK_BYTES = 1 << 18
_PREFIX = "x"  # A spreadsheet would convert a hash such as `123456789012e345` to a number.
_DEFAULT_HEADER_BYTES = 4096
_MAX_WAV_HEADER_BYTES = 1 << 16
AUDIO_ID_PATTERN = r"^x[0-9a-f]{16}$"
"""Matches the IDs that asctool writes. Other programs use the header `audio_id` for their own IDs."""


def compute_audio_id(path: str) -> str:
    """Return `x` and the 16 hexadecimal digits of the XXH3 hash of all bytes of the file `path`."""
    return hash_file(path)[0]


def hash_file(path: str) -> tuple[str, str | None]:
    """Read the file `path` once, and return its audio ID and its body digest.

    The body is everything after the header, which a recorder rewrites while it appends audio. Its digest has the form
    `START:SIZE:HASH`. It is None if the body contains only zeros, because those do not identify a recording.
    """
    file_hash = xxhash.xxh3_64()
    body_hash = xxhash.xxh3_64()
    body_size = 0
    is_blank = True
    with open(path, "rb", buffering=0) as file:
        block = file.read(_BLOCK_BYTES)
        body_start = _estimate_header_size(block)
        file_hash.update(block[:body_start])
        block = block[body_start:]
        while block:
            file_hash.update(block)
            body_hash.update(block)
            body_size += len(block)
            is_blank = is_blank and block == bytes(len(block))
            block = file.read(_BLOCK_BYTES)
    return _PREFIX + file_hash.hexdigest(), None if is_blank else f"{body_start}:{body_size}:{body_hash.hexdigest()}"


def _estimate_header_size(first_block: bytes) -> int:
    """Return the offset of the samples in a WAV file, or a size that covers the length fields of other formats."""
    if first_block.startswith((b"RIFF", b"RF64")):
        return max(0, first_block.rfind(b"data", 0, _MAX_WAV_HEADER_BYTES)) + 8
    return _DEFAULT_HEADER_BYTES


def contains_body(path: str, body_digest: str) -> bool:
    """Return whether the file `path` still has the bytes of `body_digest`, as it does if audio was only appended."""
    start, size, expected_hash = body_digest.split(":")
    body_hash = xxhash.xxh3_64()
    remaining_bytes = int(size)
    with open(path, "rb", buffering=0) as file:
        file.seek(int(start))
        while block := file.read(min(_BLOCK_BYTES, remaining_bytes)):
            body_hash.update(block)
            remaining_bytes -= len(block)
    return body_hash.hexdigest() == expected_hash
