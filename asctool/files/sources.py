"""Input file discovery and path formatting."""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from asctool.errors import AsctoolError, SkipCallback, UsageError, format_count, format_truncated_list, logger

_AUDIO_ONLY_EXTENSIONS = (
    *("wav", "wave", "bwf", "rf64", "w64", "flac", "ogg", "oga", "opus", "aif", "aiff", "aifc"),
    *("mp3", "m4a", "aac", "caf", "au", "wma", "wv", "amr", "m4b", "mka", "weba", "mp2", "ac3", "ape", "3ga"),
)
_VIDEO_EXTENSIONS = (
    *("mp4", "m4v", "mov", "3gp", "3gpp", "3g2", "webm", "mkv", "avi", "wmv", "asf", "flv", "ogv"),
    *("mpg", "mpeg", "mts", "m2ts", "mxf"),
)
AUDIO_EXTENSIONS = _AUDIO_ONLY_EXTENSIONS + _VIDEO_EXTENSIONS
ARRAY_EXTENSIONS = ("npy", "npz")
# Files with these extensions are not probed with FFmpeg. Most are listed only to save time, but those in the last row
# can contain audio: they are previews and copies of other files.
_IGNORED_EXTENSIONS = (
    *("txt", "csv", "tsv", "json", "jsonl", "parquet", "xlsx", "xml", "yaml", "toml", "md", "html", "pdf", "log"),
    *("jpg", "jpeg", "png", "heic", "svg", "zip", "gz", "tar", "py", "pkl", "pt", "h5", "onnx", *ARRAY_EXTENSIONS),
    *("jams", "lab", "mat", "ini", "yml", "ipynb", "xls"),
    *("lrv", "lrf", "bak", "tmp", "part", "crdownload"),
)
_SYSTEM_DIRECTORIES = frozenset(
    ("$recycle.bin", "recycler", "system volume information", "lost+found", "#recycle", "@recycle", "@eadir")
)
"""The lower-case names of directories that Windows, Linux and NAS devices create, although they start with no dot."""
_PLACEHOLDER_SUFFIX = ".icloud"  # iCloud Drive replaces `a.wav` with `.a.wav.icloud` until it is downloaded.
STDIN = "-"

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Source:
    """One input file."""

    name: str
    """The value of the `file` column."""
    path: str
    """Absolute, so that any worker can open it."""
    size: int = 0
    mtime_ns: int = 0
    is_stream: bool = False


def to_path_list(paths: PathLike | Iterable[PathLike]) -> list[str]:
    """Convert one path or several paths to a list of strings."""
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def escape_path(path: str) -> str:
    """Replace the bytes of `path` that are not valid UTF-8 with backslash escapes, so that a table can store it."""
    return os.fsencode(path).decode("utf-8", "backslashreplace")


def unescape_path(escaped_path: str) -> str:
    """Invert `escape_path`, unless a file with the literal name `escaped_path` exists."""
    if os.path.lexists(escaped_path):
        return escaped_path
    return re.sub(r"\\x([89a-f][\da-f])", lambda match: chr(0xDC00 + int(match[1], 16)), escaped_path)


def make_relative_path(path: PathLike, start: PathLike) -> str:
    """Return `path` relative to `start`, or the absolute path if they are on different Windows drives."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)


def format_display_name(path: str, relative_to: PathLike | None) -> str:
    """Return the value of the `file` column for `path`: normalized, escaped and with forward slashes."""
    name = os.path.normpath(path) if relative_to is None else make_relative_path(path, relative_to)
    return escape_path(name.replace(os.sep, "/"))


def is_audio(path: PathLike) -> bool:
    """Return whether `path` contains audio. Videos and files with an unknown extension are probed with FFmpeg."""
    extension = _get_extension(path)
    if extension in _AUDIO_ONLY_EXTENSIONS:
        return True
    if extension in _IGNORED_EXTENSIONS:
        return False
    from asctool.files.audio.ffmpeg import has_audio_stream  # PyAV is slow to import

    has_audio = has_audio_stream(os.path.abspath(path)) if os.path.isfile(path) else None
    # An unreadable video counts as audio, so that decoding reports its error.
    return extension in _VIDEO_EXTENSIONS if has_audio is None else has_audio


def file_exists(path: str) -> bool:
    """Return whether `path` exists, locally or in iCloud Drive."""
    return os.path.exists(path) or _has_placeholder(path)


def _has_placeholder(path: str) -> bool:
    directory, name = os.path.split(path)
    return os.path.exists(os.path.join(directory, f".{name}{_PLACEHOLDER_SUFFIX}"))


def _get_extension(path: PathLike) -> str:
    return os.path.splitext(path)[1][1:].lower()


def find_sources(
    paths: Sequence[str],
    extensions: Sequence[str],
    on_skip: SkipCallback,
    relative_to: PathLike | None = None,
    log_ignored: bool = True,
) -> list[Source]:
    """Return the files in `paths`, and the files with one of the `extensions` below its directories.

    The result is deduplicated and sorted by name. `AUDIO_EXTENSIONS` selects every file that `is_audio` accepts.
    With `log_ignored`, the other files in the directories are counted in one log message.
    """
    if not paths:
        raise UsageError("no input was specified; pass files or directories")
    sources: dict[str, Source] = {}
    visited_directories: set[str] = set()
    ignored_counts: Counter[str] = Counter()
    includes_audio = "wav" in extensions
    non_audio_extensions = set(extensions) - set(AUDIO_EXTENSIONS)

    def iter_matching_files(directory: str) -> Iterator[str]:
        for path in _walk_directory(directory, visited_directories, on_skip):
            if _get_extension(path) in non_audio_extensions or (includes_audio and is_audio(path)):
                yield path
            else:
                ignored_counts[escape_path(os.path.splitext(path)[1].lower()) or "without an extension"] += 1

    for input_path in paths:
        if input_path == STDIN:
            sources[STDIN] = Source(STDIN, STDIN, is_stream=True)
            continue
        if not (os.path.lexists(input_path) or _has_placeholder(input_path)) and len(paths) == 1:
            raise AsctoolError(f"{input_path}: no such file or directory; check the path")
        for path in iter_matching_files(input_path) if os.path.isdir(input_path) else [input_path]:
            try:
                status = os.stat(path)
            except OSError as error:
                cause = f"{error.strerror}; check the path"
                if _has_placeholder(path):
                    cause = "is not downloaded from iCloud Drive; choose Download Now in the Finder"
                on_skip(f"{escape_path(path)}: skipped: {cause}")
                continue
            is_stream = not stat.S_ISREG(status.st_mode)
            if path is input_path or not is_stream:
                source = Source(
                    format_display_name(path, relative_to),
                    os.path.abspath(path),
                    status.st_size,
                    status.st_mtime_ns,
                    is_stream,
                )
                sources.setdefault(source.path, source)
    if not sources:
        suffixes = format_truncated_list((f".{extension}" for extension in extensions), 5)
        raise AsctoolError(f"{format_truncated_list(paths)}: no {suffixes} files were found; check the path")
    if ignored_counts and log_ignored and includes_audio:
        sorted_counts = sorted(ignored_counts.items(), key=lambda item: (-item[1], item[0]))
        summary = format_truncated_list((f"{count} {extension}" for extension, count in sorted_counts), 6)
        logger.info(f"Not read as audio: {format_count(ignored_counts.total(), 'file')} ({summary}).")
    return sorted(sources.values(), key=lambda source: source.name)


def _walk_directory(top: str, visited_directories: set[str], on_skip: SkipCallback) -> Iterator[str]:
    """Yield the non-hidden files below `top`, including those that have only a placeholder.

    Symbolic links are followed, except those to `top` or its ancestors.
    """

    def report_error(error: OSError) -> None:
        on_skip(f"{escape_path(error.filename)}: skipped: {error.strerror}; check its permissions")

    roots = [top]
    real_top = os.path.realpath(top) + os.sep
    for root in roots:  # symbolic links are visited last, so that a directory is listed under its real name
        for directory, subdirectories, names in os.walk(root, onerror=report_error):
            # Directories are identified by real path, because some network drives report inode 0 for all of them.
            if (real_path := os.path.realpath(directory)) in visited_directories:
                subdirectories.clear()
                continue
            visited_directories.add(real_path)
            subdirectories[:] = sorted(
                name for name in subdirectories if not name.startswith(".") and name.lower() not in _SYSTEM_DIRECTORIES
            )
            links = filter(os.path.islink, (os.path.join(directory, name) for name in subdirectories))
            roots += [link for link in links if not real_top.startswith(os.path.join(os.path.realpath(link), ""))]
            names = [
                name[1 : -len(_PLACEHOLDER_SUFFIX)] if name[0] == "." and name.endswith(_PLACEHOLDER_SUFFIX) else name
                for name in names
            ]
            yield from (os.path.join(directory, name) for name in names if not name.startswith("."))
