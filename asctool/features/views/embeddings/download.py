"""Download, verify and cache third-party weights."""

import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from asctool.errors import AsctoolError, logger

WEIGHTS_DIRECTORY_VARIABLE = "ASCTOOL_WEIGHTS"
_TIMEOUT_S = 30
_RETRIED_STATUSES = (429, 500, 502, 503, 504)
_MAX_RETRY_COUNT = 4
_BACKOFF_FACTOR_S = 1  # without a Retry-After header, the retries wait 0, 2, 4 and 8 s
_MAX_RETRY_AFTER_S = 30


@dataclass(frozen=True)
class RemoteFile:
    """A published file. `name` is its file name in the cache directory."""

    name: str
    url: str
    sha256: str


def fetch_cached_file(remote: RemoteFile) -> Path:
    """Return the path of a verified copy of `remote`, and download it if it does not exist.

    The copy is in the directory `$ASCTOOL_WEIGHTS` if that is set, and otherwise in the user's cache directory.
    """
    import platformdirs

    directory = os.environ.get(WEIGHTS_DIRECTORY_VARIABLE) or platformdirs.user_cache_path("asctool")
    path = Path(directory).expanduser() / remote.name
    if not path.exists():
        _download_file(remote, path)
    # A mismatching file is not overwritten, because the user may have created it.
    if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != remote.sha256:
        raise AsctoolError(f"{path}: does not match the SHA-256 of {remote.url}; delete it and run the command again")
    return path


def _download_file(remote: RemoteFile, path: Path) -> None:
    """Download `remote` to `path`. The file is created only if it is complete and has the expected hash."""
    import requests
    from requests.adapters import HTTPAdapter
    from urllib3 import Retry

    remedy = f"download {remote.url} and save it as {path}, or set {WEIGHTS_DIRECTORY_VARIABLE} to its directory"
    retry = Retry(
        total=_MAX_RETRY_COUNT,
        connect=0,  # Without a network, the command fails at once.
        status_forcelist=_RETRIED_STATUSES,
        backoff_factor=_BACKOFF_FACTOR_S,
        retry_after_max=_MAX_RETRY_AFTER_S,
        raise_on_status=False,
    )
    with requests.Session() as session:
        for prefix in "http://", "https://":
            session.mount(prefix, HTTPAdapter(max_retries=retry))
        try:
            response = session.get(remote.url, timeout=_TIMEOUT_S)
        except requests.RequestException as error:
            raise AsctoolError(f"{remote.name}: cannot be downloaded ({type(error).__name__}); {remedy}") from None
    if not response.ok:
        status = f"HTTP {response.status_code} {response.reason}"
        raise AsctoolError(f"{remote.name}: cannot be downloaded ({status}); {remedy}")
    if hashlib.sha256(response.content).hexdigest() != remote.sha256:
        raise AsctoolError(f"{remote.name}: the download has the wrong SHA-256; {remedy}")
    path.parent.mkdir(parents=True, exist_ok=True)
    # A file in a temporary directory gets its mode from the umask, whereas a temporary file has the mode 0600.
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        temporary_path.write_bytes(response.content)
        temporary_path.replace(path)
    logger.info(f"Downloaded {remote.name} to {path.parent}")
