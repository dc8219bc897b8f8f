"""The noise indicators Lden and Lnight, as Annex I of Directive 2002/49/EC defines them."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.errors import UsageError
from asctool.postprocessing.sound_levels import convert_power_to_db

_PENALTIES_DB = np.array([0, 5, 10])
_HOUR_PATTERN = re.compile(r"\s*([01]?\d|2[0-4])(?::00)?\s*")


@dataclass(frozen=True)
class NoiseIndicators:
    """A site's indicators. The arrays have one value each for the day, the evening and the night."""

    lden_db: float
    levels_db: FloatArray
    """Lday, Levening and Lnight, without penalties. A period without recordings is NaN, which makes `lden_db` NaN."""
    recorded_s: FloatArray
    elapsed_s: FloatArray
    """The time that belongs to each period during the survey, and at least one whole period."""


@dataclass(frozen=True)
class DayPeriods:
    """The local hours at which the day, the evening and the night start."""

    start_hours: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the value of `--lden-periods`."""
        matches = list(map(_HOUR_PATTERN.fullmatch, text.split(",")))
        periods = cls(tuple(int(match[1]) % 24 for match in matches if match))
        if not (len(matches) == 3 and all(matches) and periods.lengths_h.all() and periods.lengths_h.sum() == 24):
            raise UsageError(
                f"--lden-periods {text!r} is invalid; pass the whole hours at which the day, the evening and the night "
                "start, in that order, such as 7,19,23"
            )
        return periods

    @property
    def lengths_h(self) -> IntArray:
        return np.asarray(np.diff([*self.start_hours, self.start_hours[0]]) % 24)

    def format_ranges(self) -> list[str]:
        """Return the clock times of each period, such as `07:00 to 19:00`."""
        return [
            f"{hour:02}:00 to {(hour + length) % 24:02}:00" for hour, length in zip(self.start_hours, self.lengths_h)
        ]

    def compute_indicators(
        self, hours: IntArray, power: FloatArray, recorded_s: FloatArray, elapsed_s_by_hour: FloatArray
    ) -> NoiseIndicators:
        """Combine hourly rows, each with its local hour of the day, mean A-weighted power and recorded seconds.

        `elapsed_s_by_hour` has the time that the survey spent in each of the 24 hours of the day.
        """
        period_by_hour = np.roll(np.repeat(np.arange(3), self.lengths_h), self.start_hours[0])
        totals_s = np.bincount(period_by_hour[hours], recorded_s, 3)
        energy = np.bincount(period_by_hour[hours], power * recorded_s, 3)
        mean_power = np.divide(energy, totals_s, out=np.full(3, np.nan), where=totals_s > 0)
        penalized_power = np.average(mean_power * 10 ** (_PENALTIES_DB / 10), weights=self.lengths_h, keepdims=True)
        return NoiseIndicators(
            lden_db=float(convert_power_to_db(penalized_power)[0]),
            levels_db=convert_power_to_db(mean_power),
            recorded_s=totals_s,
            elapsed_s=np.maximum(np.bincount(period_by_hour, elapsed_s_by_hour), 3600.0 * self.lengths_h),
        )
