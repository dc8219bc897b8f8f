"""The text of durations, levels and fractions in HTML tables."""

import numpy as np


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes or hours, depending on its size."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_level(level_db: float) -> str:
    """Format `level_db` with one decimal, or as `-` if it is NaN."""
    return "-" if np.isnan(level_db) else f"{level_db:.1f}"


def format_fraction(fraction: float) -> str:
    """Format `fraction` as a percentage. Only 0 is shown as 0%, and only 1 as 100%."""
    if np.isnan(fraction):
        return "-"
    percent = round(100 * fraction, 4)
    if 0 < percent < 1:
        return f"{percent:.2f}%" if percent >= 0.01 else "<0.01%"
    return f"{min(percent, 99.9):.1f}%" if 99 < percent < 100 else f"{percent:.0f}%"
