"""The excerpts of one HTML page: their screening for speech, and what the user and the reader are told about them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from asctool.errors import format_count, logger
from asctool.inference.tagging.base import Tagger
from asctool.inference.tagging.loading import load_tagger
from asctool.reports.pages.excerpt_options import ExcerptOptions
from asctool.reports.pages.excerpts import Excerpt, ExcerptRequest, ExcerptSignal, encode_excerpt, map_excerpts
from asctool.reports.pages.page import render_audio_player, render_notice
from asctool.reports.pages.speech_screen import SPEECH_TAG, screen_signal


@dataclass(frozen=True)
class _RowAudio:
    """The result for a row whose audio was read."""

    excerpt: Excerpt | None
    """None if it is withheld."""
    tags: tuple[str, ...]


class ExcerptSet:
    """Cuts and screens the excerpts of a page's rows. All audio and spectrograms in a page come from its set."""

    def __init__(self, options: ExcerptOptions, build_request: Callable[[int], ExcerptRequest]) -> None:
        """`build_request` returns the request for a row index."""
        self.options = options
        self._build_request = build_request
        self._audio_by_row: dict[int, _RowAudio | None] = {}  # None if the audio cannot be found or read

    @property
    def by_row(self) -> dict[int, Excerpt | None]:
        """The excerpt of each row that was cut and not withheld, or None if its audio cannot be found or read."""
        return {
            row: audio.excerpt if audio else None
            for row, audio in self._audio_by_row.items()
            if not self._is_withheld(row)
        }

    def cut(self, rows: Iterable[int], with_tags: bool = False) -> None:
        """Add the excerpts of `rows`. With `with_tags`, they are tagged even if they are not screened."""
        if not (requests := {row: self._build_request(row) for row in rows if row not in self._audio_by_row}):
            return
        tagger = load_tagger() if with_tags or not self.options.include_speech else None
        audio_by_request = map_excerpts(partial(self._process_signal, tagger), requests.values())
        self._audio_by_row |= {row: audio_by_request.get(request) for row, request in requests.items()}

    def cut_examples(self, candidates: list[Iterator[int]]) -> list[int]:
        """Cut rows from each iterator of `candidates` until one is not withheld, and return all rows that were cut.

        An iterator that is listed several times provides several examples.
        """
        cut_rows = []
        while drawn := [(row, iterator) for iterator in candidates if (row := next(iterator, None)) is not None]:
            rows = [row for row, _ in drawn]
            self.cut(rows)
            cut_rows += rows
            candidates = [iterator for row, iterator in drawn if self._is_withheld(row)]
        return cut_rows

    def get_tags(self, row: int) -> tuple[str, ...]:
        """Return the tags that the tagger found in the excerpt of `row`."""
        return audio.tags if (audio := self._audio_by_row.get(row)) else ()

    def render_player(self, row: int) -> str:
        """Render the audio player of `row`, or a note if its excerpt is withheld, or "" if it has none."""
        if not (audio := self._audio_by_row.get(row)):
            return ""
        return render_audio_player(audio.excerpt.mp3) if audio.excerpt else "<small>Withheld: possible speech</small>"

    def announce_contents(self) -> str:
        """Log which audio the page contains, and return the HTML that tells its reader, or "" if no audio was read."""
        embedded_count = sum(map(bool, self.by_row.values()))
        withheld_count = sum(map(self._is_withheld, self._audio_by_row))
        if not embedded_count + withheld_count:
            return ""
        statement = f"contains {format_count(embedded_count, 'audio excerpt')}"
        if self.options.include_speech:
            statement += ", not screened for speech."
        else:
            statement += f". Automatic screening for speech withheld {format_count(withheld_count, 'excerpt')}."
        if not embedded_count:
            logger.info(f"The report {statement} Pass --include-speech to turn the screening off.")
            return render_notice(f"This page {statement}")
        if not self.options.include_speech:
            statement += " The screening can miss speech, especially if it is quiet, distant or brief."
        logger.warning(f"The report {statement} Pass --excerpts 0 to omit all audio.")
        return render_notice(f"This page {statement} Listen to the audio before you share the page.")

    def _is_withheld(self, row: int) -> bool:
        return (audio := self._audio_by_row[row]) is not None and audio.excerpt is None

    def _process_signal(self, tagger: Tagger | None, request: ExcerptRequest, signal: ExcerptSignal) -> _RowAudio:
        """Tag `signal`, and encode it unless the tagger or the table's own tags indicate speech that is not allowed."""
        if self.options.include_speech:  # only the screening needs the context
            signal = ExcerptSignal(signal.samples, context=signal.samples)
        result = screen_signal(tagger, signal) if tagger else None
        has_speech_tag = any(SPEECH_TAG in tag.casefold() for tag in request.table_tags)
        is_cleared = result is not None and not result.may_contain_speech and not has_speech_tag
        excerpt = encode_excerpt(signal.samples) if is_cleared or self.options.include_speech else None
        return _RowAudio(excerpt, result.tags if result else ())
