"""The parts of a site's section that have audio: its loudest events, and the examples of its scenes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Self

import numpy as np

from asctool.reports.canvas import Palette
from asctool.reports.pages.excerpt_set import ExcerptSet
from asctool.reports.pages.excerpts import read_row_tags
from asctool.reports.pages.formatting import format_duration, format_level
from asctool.reports.pages.page import hide_in_print, render_paragraph, render_swatch
from asctool.reports.pages.rows import interleave_round_robin
from asctool.reports.pages.site import Site
from asctool.reports.pages.site_rows import MIN_EVENT_SEPARATION_S
from asctool.reports.pages.tables import render_table

_MAX_EXAMPLES_PER_SCENE = 3
_CANDIDATES_PER_EXAMPLE = 8  # limits the run time if most of the audio contains speech


@dataclass(frozen=True)
class SiteExcerpts:
    """The excerpts of all sites."""

    excerpts: ExcerptSet
    example_rows: list[int]

    @classmethod
    def cut(cls, sites: list[Site], excerpts: ExcerptSet, max_count: int) -> Self:
        """Add up to `max_count` excerpts to `excerpts`. Events get up to half, and the examples get the remainder."""
        ranked_rows = chain.from_iterable(zip_longest(*(site.rows.loudest_indices for site in sites)))
        event_rows = [row for row in ranked_rows if row is not None][: (max_count + 1) // 2]
        excerpts.cut(event_rows, with_tags=True)
        cut_rows = excerpts.cut_examples(_sample_candidates(sites, max_count - len(excerpts.by_row)))
        excerpt_by_row = excerpts.by_row
        return cls(excerpts, [row for row in cut_rows if excerpt_by_row.get(row)])

    def render_events(self, site: Site) -> str:
        """Render a table of the loudest events of `site`, or return "" if it has none."""
        if not site.rows.loudest_indices:
            return ""
        table = [["Time", "Duration", "LAeq", "Tags"]]
        for row in site.rows.loudest_indices:
            values = site.all_rows.read_row(row)
            table.append(
                [
                    site.all_rows.format_time(row),
                    format_duration(values.end_s[0] - values.start_s[0]),
                    format_level(values.laeq_db[0]),
                    ", ".join(read_row_tags(values.table, 0) or self.excerpts.get_tags(row)) or "-",
                ]
            )
        players = list(map(self.excerpts.render_player, site.rows.loudest_indices))
        note = (
            f"These are the rows with the highest LAeq that are at least {MIN_EVENT_SEPARATION_S} s apart. Tags are a "
            "model's predictions, and may not name the cause of the level."
        )
        return f"<h3>Loudest events</h3>{render_table(table, players=players)}{render_paragraph(note)}"

    def render_examples(self, site: Site, palette: Palette) -> str:
        """Render an audio player for each example of `site`, with the most frequent scene first."""
        rows = site.all_rows
        scene_order = list(site.seconds_by_scene)
        is_example = np.zeros(len(rows), bool)
        is_example[self.example_rows] = True
        site_rows = site.rows.indices[is_example[site.rows.indices]].tolist()
        scene_by_row = {row: rows.classes[rows.class_index[row]] for row in site_rows}
        players = [
            f"<figure><figcaption>{render_swatch(scene, palette[scene])} <small>{rows.format_time(row)}</small>"
            f"</figcaption>{self.excerpts.render_player(row)}</figure>"
            for row, scene in sorted(scene_by_row.items(), key=lambda item: scene_order.index(item[1]))
        ]
        return hide_in_print(f'<h3>Excerpts</h3><div class="excerpts">{"".join(players)}</div>') if players else ""


def _sample_candidates(sites: list[Site], max_count: int) -> list[Iterator[int]]:
    """Return the candidate rows for each of up to `max_count` examples, with a few examples per site and scene.

    The rows are sampled at random, so that they are representative. Frequent scenes take priority, and the examples of
    one site and scene share their iterator. The loudest rows are excluded, because the page already lists them.
    """
    rows_by_group = {
        scene_rank * len(sites) + site_index: site.find_example_rows(scene)
        for site_index, site in enumerate(sites)
        for scene_rank, scene in enumerate(site.seconds_by_scene)
        if scene in site.all_rows.classes
    }
    group_ids = np.array([group for group, rows in rows_by_group.items() for _ in rows[:_MAX_EXAMPLES_PER_SCENE]], int)
    rng = np.random.default_rng(0)
    candidates = []
    for group, example_count in Counter(interleave_round_robin(group_ids, group_ids)[:max_count].tolist()).items():
        rows = rows_by_group[group]
        sample = rng.choice(rows, min(len(rows), example_count * _CANDIDATES_PER_EXAMPLE), replace=False)
        candidates += [iter(sample.tolist())] * example_count
    return candidates
