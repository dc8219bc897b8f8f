"""Decides whether a run reuses, recomputes, retains or drops the results that its output already contains.

The rule is that a result is replaced only by a result for the same audio. Any other loss requires `--prune`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from asctool.errors import AsctoolError, InvalidInputError, SkipCallback, format_count, format_truncated_list, logger
from asctool.files.audio.audio_id import compute_audio_id, contains_body
from asctool.files.audio.decoding import DecodeOptions, TruncatedAudioError, read_stretches
from asctool.files.sources import Source, escape_path, file_exists, unescape_path
from asctool.outputs.cache_key import compute_sampled_digest
from asctool.outputs.journal import Journal, JournalEntry, read_sampled_digest


class _Content(Enum):
    """How a file compares with the file that its results were computed from."""

    SAME = auto()
    EXTENDED = auto()
    """It still contains the old audio, after a recorder has appended more or has rewritten the header."""
    UNREADABLE = auto()
    DIFFERENT = auto()


def _decode_first_second(path: str) -> None:
    next(read_stretches(path, DecodeOptions(stretch_s=1.0)), None)


@dataclass(frozen=True)
class ResumePolicy:
    """The options that determine which results may be removed from `output`."""

    output: Path
    on_skip: SkipCallback
    prune: bool = False
    """Whether to drop the results of files that no longer exist, or that now contain different audio."""
    protect_results: bool = True
    """False if the journal is only a cache, because the user has deleted the output or is replacing it."""
    validate_input: Callable[[str], object] = _decode_first_second
    """Raises InvalidInputError or OSError if the file at a path cannot produce a result."""

    def reconcile(self, journal: Journal, sources: Sequence[Source]) -> list[Source]:
        """Update `journal` for `sources`. Return the files that keep their results, and must not be processed.

        If results would be lost, AsctoolError is raised and `journal` is not modified.
        """
        entries = journal.list_entries()
        matches, unlisted = self._match_sources(entries, sources)
        if not self.protect_results:
            journal.delete(entry.name for entry in entries if entry not in matches[_Content.SAME])
            journal.update(_relocate_entries(matches[_Content.SAME], {}))
            return []

        missing = {entry for entry in unlisted if not file_exists(unescape_path(entry.path))}
        retained = [entry for entry in unlisted if not (self.prune and entry in missing)]
        unreadable = matches[_Content.UNREADABLE]
        renamed = [entry for entry, source in unreadable.items() if entry.name != source.name]
        self._reject_name_collisions([*retained, *renamed], {source.name: source for source in sources})
        if not self.prune:
            self._reject_different_audio(matches[_Content.DIFFERENT])

        journal.delete(entry.name for entry in {*matches[_Content.DIFFERENT], *unlisted}.difference(retained))
        journal.update(_relocate_entries(matches[_Content.SAME], matches[_Content.EXTENDED]))
        extended_names = [source.name for source in matches[_Content.EXTENDED].values()]
        if self.prune:
            journal.delete(extended_names)
        else:
            journal.mark_outdated(extended_names)
        journal.commit()

        for entry in unreadable:
            self.on_skip(f"{entry.name}: skipped: is now empty or unreadable, so it keeps its previous results")
        self._log_files("recomputing {} that changed ({})", [*matches[_Content.EXTENDED], *matches[_Content.DIFFERENT]])
        self._log_files("keeping the results of {} that this command does not include ({})", {*retained} - missing)
        if self.prune:
            self._log_files("dropping {} that cannot be found ({})", missing)
        else:
            self._log_files("keeping the results of {} that cannot be found ({}); --prune drops them", missing)
        return [Source(entry.name, entry.path) for entry in (*retained, *unreadable)]

    def _match_sources(
        self, entries: list[JournalEntry], sources: Sequence[Source]
    ) -> tuple[dict[_Content, dict[JournalEntry, Source]], list[JournalEntry]]:
        """Return the source of each entry, grouped by the state of its content, and the entries that have none.

        A source matches by its path or, if its directory was moved, by its name and its audio.
        """
        source_by_path = {escape_path(source.path): source for source in sources}
        journal_paths = {entry.path for entry in entries}
        new_source_by_name = {
            source.name: source for path, source in source_by_path.items() if path not in journal_paths
        }
        matches: dict[_Content, dict[JournalEntry, Source]] = {content: {} for content in _Content}
        unlisted = []
        for entry in entries:
            if source := source_by_path.get(entry.path):
                matches[self._compare_content(entry, source)][entry] = source
            elif (source := new_source_by_name.get(entry.name)) and (
                content := self._compare_content(entry, source)
            ) is not _Content.DIFFERENT:
                matches[content][entry] = source
            else:
                unlisted.append(entry)
        return matches, unlisted

    def _compare_content(self, entry: JournalEntry, source: Source) -> _Content:
        """Compare `source` with `entry`. The whole file is read only if its path, size or mtime has changed."""
        metadata = entry.metadata
        has_same_status = (source.size, source.mtime_ns) == (entry.size, entry.mtime_ns)
        is_unmoved = escape_path(source.path) == entry.path
        try:
            # The sampled digest detects another memory card whose recorder writes equal sizes and times.
            if source.size == entry.size and entry.digest in (None, compute_sampled_digest(source.path)):
                if has_same_status and (is_unmoved or not metadata.audio_id):
                    return _Content.SAME
                if metadata.audio_id and compute_audio_id(source.path) == metadata.audio_id:
                    return _Content.SAME
                if entry.digest and not metadata.audio_id:  # Format 2 has no proof that the old results still apply.
                    return _Content.EXTENDED
            if metadata.body_digest and contains_body(source.path, metadata.body_digest):
                return _Content.EXTENDED
            self.validate_input(source.path)
        except TruncatedAudioError:
            pass
        except OSError:
            return _Content.SAME if has_same_status and is_unmoved else _Content.UNREADABLE
        except InvalidInputError:
            return _Content.UNREADABLE
        return _Content.DIFFERENT

    def _reject_name_collisions(self, retained: list[JournalEntry], source_by_name: Mapping[str, Source]) -> None:
        """Raise if an input has the same name as a different file whose results are retained."""
        if collisions := [entry for entry in retained if entry.name in source_by_name]:
            example = collisions[0]
            raise AsctoolError(
                f"{self.output}: already contains results for {format_count(len(collisions), 'file')} with the same "
                f"name but other audio ({example.name} was {example.path}, and is now "
                f"{escape_path(source_by_name[example.name].path)}); pass a parent directory as --relative-to to make "
                "the names unique, or choose another -o; --prune drops the results of missing files, and --force all"
            )

    def _reject_different_audio(self, entries: Collection[JournalEntry]) -> None:
        if entries:
            raise AsctoolError(
                f"{self.output}: contains results for other audio at the paths of {format_count(len(entries), 'file')} "
                f"({format_truncated_list(entry.name for entry in entries)}), possibly from another memory card or "
                "from before an edit; copy each card to its own directory, choose another -o, or replace those "
                "results with --prune"
            )

    def _log_files(self, template: str, entries: Collection[JournalEntry]) -> None:
        """Log `template`, formatted with the count and the names of `entries`, unless there are none."""
        if entries:
            names = format_truncated_list(sorted(entry.name for entry in entries))
            logger.info(f"{self.output}: {template.format(format_count(len(entries), 'file'), names)}.")


def _relocate_entries(
    unchanged: Mapping[JournalEntry, Source], extended: Mapping[JournalEntry, Source]
) -> dict[str, JournalEntry]:
    """Return the entries that must be updated to describe their sources, by their previous name."""
    updated_entries = {}
    for entry, source in (*unchanged.items(), *extended.items()):
        updated = replace(entry, name=source.name, path=escape_path(source.path))
        if entry in unchanged:  # An extended file stays recognizable as changed until it has new results.
            updated = replace(updated, mtime_ns=source.mtime_ns)
            if entry.digest is None:
                updated = replace(updated, digest=read_sampled_digest(source))
        if updated != entry:
            updated_entries[entry.name] = updated
    return updated_entries
