"""The style, colors and axis helpers that all figures share."""

import io
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, tzinfo

import matplotlib
import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from asctool.arrays import FloatArray
from asctool.text_layout import replace_control_characters

BLUE = "#3580c8"  # visible on light and on dark backgrounds
UNCERTAIN = "(uncertain)"
SILENT = "(silent)"
_STATUS_COLORS = {UNCERTAIN: (0.68, 0.68, 0.68, 1.0), SILENT: (0.35, 0.35, 0.35, 1.0)}
MAX_LABEL_LENGTH = 32
# The saturated colors of the `tab20` colormap, then the light ones. 14 and 15 are gray.
_TAB20_INDICES = 0, 2, 4, 6, 8, 10, 12, 16, 18, 1, 3, 5, 7, 9, 11, 13, 17, 19
_TICK_FREQUENCIES_HZ = 100, 500, 1000, 2000, 4000, 8000, 16000, 32000, 64000, 128000
_MIN_TICK_SPACING = 0.14  # As a fraction of the axis height.

Color = tuple[float, float, float, float]
"""Red, green, blue and alpha, each from 0 to 1."""
Palette = dict[str, Color]
"""A color for each class name."""


@contextmanager
def apply_figure_style() -> Iterator[None]:
    """Apply the Matplotlib settings. Create and render figures in this context, or `$` in a name starts math text."""
    style = {
        "text.parse_math": False,
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "asctool",
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # Characters that the font lacks are drawn as boxes.
        yield


def create_figure(width: float, height: float) -> Figure:
    """Create an empty figure of `width` by `height` inches."""
    return Figure((width, height), dpi=130, layout="constrained")


def render_figure(figure: Figure, image_format: str, is_transparent: bool = False) -> bytes:
    """Encode `figure` as `png`, `svg` or `pdf`. The creation date is omitted, so that the bytes are reproducible."""
    buffer = io.BytesIO()
    metadata = {"svg": dict.fromkeys(("Date", "Creator", "Format", "Type")), "pdf": {"CreationDate": None}}
    figure.savefig(buffer, format=image_format, metadata=metadata.get(image_format), transparent=is_transparent)
    return buffer.getvalue()


def truncate_label(name: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Return `name` on one line. If it is longer than `max_length`, replace its middle with an ellipsis."""
    label = replace_control_characters(name)
    prefix_length = max_length * 3 // 8
    return label if len(label) <= max_length else f"{label[:prefix_length]}…{label[prefix_length + 1 - max_length :]}"


def generate_colors(count: int) -> list[Color]:
    """Return `count` distinct colors. Gray is excluded, because it is reserved for uncertain and silent rows."""
    if count > len(_TAB20_INDICES):
        return [matplotlib.colormaps["turbo"](index / (count - 1)) for index in range(count)]
    return [matplotlib.colormaps["tab20"](index) for index in _TAB20_INDICES[:count]]


def assign_class_colors(classes: Iterable[str]) -> Palette:
    """Assign a color to each of `classes`, and a shade of gray to `UNCERTAIN` and `SILENT`.

    Pass all of a model's classes, so that a class has the same color in all figures.
    """
    names = sorted(classes)
    return dict(zip(names, generate_colors(len(names)))) | _STATUS_COLORS


def convert_to_axis_times(timestamps: FloatArray) -> FloatArray:
    """Convert seconds since 1970 to the coordinates of a clock axis."""
    return np.asarray(dates.date2num(datetime.fromtimestamp(0, UTC)) + timestamps / dates.SEC_PER_DAY)


class _ClockLocator(dates.AutoDateLocator):
    """A locator that places a tick at both occurrences of a time that the end of daylight saving time repeats."""

    def __call__(self) -> list[float]:
        times = dates.num2date(super().__call__(), self.tz)  # type: ignore[no-untyped-call]
        return sorted({float(dates.date2num(time.replace(fold=fold))) for time in times for fold in (0, 1)})


def format_clock_axis(axes: Axes, zone: tzinfo | None, max_tick_count: int = 8) -> None:
    """Label an x axis of absolute times with the clock times in `zone`, and with the date wherever it changes.

    A `zone` of None means that the zone is unknown, and that the clock times were counted as UTC.
    """
    locator = _ClockLocator(zone or UTC, minticks=2, maxticks=max_tick_count)  # type: ignore[no-untyped-call]
    axes.set_xlabel(f"Time ({zone})" if zone else "Time")
    axes.xaxis.set(
        major_locator=locator,
        major_formatter=dates.ConciseDateFormatter(
            locator,
            zone or UTC,
            formats=["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%H:%M:%S"],
            offset_formats=["", "%Y", "%Y", "%Y-%m-%d", "%Y-%m-%d", "%Y-%m-%d"],
            zero_formats=["", "%Y", "%d %b", "%d %b", "%H:%M", "%H:%M:%S"],
        ),
    )


def compute_frequency_ticks(band_centers_hz: FloatArray) -> dict[str, float]:
    """Return the frequency ticks of a spectrogram: each label, such as `500` or `2k`, and its position from 0 to 1."""
    band_positions = (np.arange(len(band_centers_hz)) + 0.5) / len(band_centers_hz)
    ticks = {}
    previous_position = -1.0
    for hz in _TICK_FREQUENCIES_HZ:
        position = float(np.interp(hz, band_centers_hz, band_positions))
        if band_centers_hz[0] <= hz <= band_centers_hz[-1] and position > previous_position + _MIN_TICK_SPACING:
            ticks[f"{hz // 1000}k" if hz >= 1000 else str(hz)] = previous_position = position
    return ticks
