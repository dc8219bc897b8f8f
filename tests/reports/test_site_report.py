"""Times, schedules and noise indicators in the site report."""

import io
import math
import re
from base64 import b64decode
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import matplotlib.image
import numpy as np
import pytest
from helpers import run_cli, run_expecting_error
from pages import add_hours, open_report, read_table, read_visible_text, write_recordings

from asctool.reports.pages.schedule import Schedule

HOUR_S = 3600
DAY_S = 86400
HELSINKI = ZoneInfo("Europe/Helsinki")


def read_hour_map(page):
    """Return the RGBA colors of the day-by-hour map, with shape (days, 48 half hours, 4)."""
    data_url = page.locator("svg[aria-label^='Dominant'] image").get_attribute("xlink:href")
    return matplotlib.image.imread(io.BytesIO(b64decode(data_url.partition(",")[2])))


@pytest.mark.parametrize("has_named_zone", [True, False])
@pytest.mark.parametrize(("day", "hour_count"), [((2024, 3, 31), 23), ((2024, 10, 27), 25)])
def test_daylight_saving_change_shows_every_hour_and_no_gap(page, day, hour_count, has_named_zone):
    midnight = datetime(*day, tzinfo=HELSINKI).astimezone(UTC)
    starts = [time.astimezone(HELSINKI) for time in add_hours(midnight, range(hour_count))]
    labels = ["bus" if index % 2 else "park" for index in range(hour_count)]
    columns = {"timezone": "Europe/Helsinki"} if has_named_zone else {}
    open_report(page, write_recordings(starts, HOUR_S, np.arange(hour_count) - 60, labels, **columns), "--excerpts", 0)
    assert read_table(page, "Gaps")[0][3:6] == [f"{hour_count}.0 h", "100%", "0"]
    assert f"Times are in {columns.get('timezone', 'UTC+02:00 and UTC+03:00')}." in page.inner_text("body")
    (cells,) = read_hour_map(page)
    assert cells[:, 3].all() and np.diff(cells, axis=0).any(axis=1).sum() == hour_count - 1
    line = page.locator("svg[aria-label='Levels over time'] g[id^=line2d] > path[clip-path]").get_attribute("d")
    x_coordinates = np.array(re.findall(r"[ML] ([\d.]+)", line), float)
    steps = np.diff(x_coordinates)
    np.testing.assert_allclose(steps[steps != 0], [np.ptp(x_coordinates) / hour_count] * hour_count, atol=1e-3)


def test_duty_cycle_with_missing_days_has_one_gap_and_empty_rows(page):
    hours = [*range(10 * 24), *range(15 * 24, 30 * 24)]
    table = write_recordings(add_hours(datetime(2024, 6, 1), hours), 20)
    open_report(page, table, "--excerpts", 0)
    assert read_table(page, "Gaps")[0][4:6] == ["83%", "1"]
    assert page.get_by_text("Inferred schedule: 20 s every 60 min.").is_visible()
    assert page.get_by_text("2024-06-10 23:00:20").is_visible()
    assert read_hour_map(page)[..., 3].mean(axis=1).tolist() == [1] * 10 + [0] * 5 + [1] * 15
    recorded_area = page.locator("svg[aria-label^='Coverage'] g[id^=FillBetween]").bounding_box()
    assert recorded_area["height"] > 30

    run_cli("aggregate", table, "--every", "1h", "-o", "hours.csv")
    open_report(page, "hours.csv")
    assert read_table(page, "Gaps")[0][4:6] == ["83%", "1"]


def list_daily_starts(days, start_s, count=1, interval_s=0, drift_s=0):
    return [day * (DAY_S + drift_s) + start_s + index * interval_s for day in days for index in range(count)]


SCHEDULES = {
    "continuous": (np.arange(240) * HOUR_S, HOUR_S),
    "pause to write each file": (np.arange(3000) * 60, 55),
    "cycle that drifts through the day": (np.arange(240) * 3620, 20),
    "jitter": (np.arange(240) * HOUR_S + np.random.default_rng(0).integers(0, 30, 240), 20),
    "once a day": (list_daily_starts(range(30), 6 * HOUR_S), 20),
    "nights": (list_daily_starts(range(14), 20 * HOUR_S, 10, HOUR_S), HOUR_S),
    "duty cycle at night": (list_daily_starts(range(14), 20 * HOUR_S, 60, 600), 60),
    "follows sunrise": (list_daily_starts(range(40), 5 * HOUR_S, 4, 1800, drift_s=-120), 1800),
    "dawn and dusk": (list_daily_starts(range(14), 5 * HOUR_S, 2, 14 * HOUR_S), 2 * HOUR_S),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule_counts_only_omitted_recordings_as_missing(name):
    all_starts, duration_s = np.array(SCHEDULES[name][0], float), SCHEDULES[name][1]
    tolerance = 0.15 if name == "follows sunrise" else 0.01  # The hours drift during an outage.
    third = len(all_starts) // 3
    for omitted in [], [third + 1], range(third, third + third // 2):
        starts = np.delete(all_starts, omitted)
        schedule = Schedule.infer(starts, starts + duration_s, np.zeros(len(starts)))
        assert len(schedule.outages) == bool(omitted)
        assert schedule.missing_s == pytest.approx(len(omitted) * duration_s, rel=tolerance)


@pytest.mark.parametrize("follows_local_time", [True, False])
def test_daily_hours_have_no_gap_at_daylight_saving_change(follows_local_time):
    days = np.arange(4)
    offsets_s = np.where(days < 3, 3, 2) * float(HOUR_S)
    starts = days * DAY_S + 8.0 * HOUR_S - follows_local_time * offsets_s
    assert Schedule.infer(starts, starts + 6 * HOUR_S, offsets_s).outages == []


def test_irregular_recordings_have_no_schedule():
    starts = np.sort(np.random.default_rng(0).uniform(0, 10 * DAY_S, 12))
    schedule = Schedule.infer(starts, starts + 30, np.zeros(12))
    assert (schedule.duty_cycle, schedule.has_daily_hours, len(schedule.outages)) == (None, False, 11)


@pytest.mark.parametrize("start_hours", [(7, 19, 23), (8, 21, 0)])
@pytest.mark.usefixtures("skip_figure_rendering")
def test_lden_and_coverage_match_direct_computation(page, start_hours):
    rng = np.random.default_rng(0)
    midnight = datetime(2024, 10, 26, tzinfo=HELSINKI).astimezone(UTC)
    all_starts = [midnight + timedelta(minutes=30 * index) for index in range(2 * 73)]
    starts = [all_starts[0], *(start for start in all_starts[1:-1] if rng.random() < 0.7), all_starts[-1]]
    levels_db = rng.uniform(-60, -20, len(starts)).round(2)
    options = ["--lden-periods", "08:00,21,24"] if start_hours[0] == 8 else []
    table = write_recordings(starts, 1800, levels_db)
    open_report(page, table, "--timezone", "Europe/Helsinki", "--calibration", 94, "--excerpts", 0, *options)

    day, evening, night = start_hours
    periods = range(day, evening), range(evening, night or 24), [*range(night or 24, 24), *range(day)]
    expected_cells = []
    weighted_power = 0
    for hours, penalty_db in zip(periods, (0, 5, 10)):
        powers = [10 ** (db / 10) for start, db in zip(starts, levels_db) if start.astimezone(HELSINKI).hour in hours]
        level_db = 94 + 10 * math.log10(sum(powers) / len(powers))
        slot_count = sum(start.astimezone(HELSINKI).hour in hours for start in all_starts)
        expected_cells += [f"{level_db:.1f}", f"{len(powers) / slot_count:.0%}"]
        weighted_power += len(hours) / 24 * 10 ** ((level_db + penalty_db) / 10)
    lden_cells = [f"{10 * math.log10(weighted_power):.1f}", f"{len(starts) / len(all_starts):.0%}"]
    assert read_table(page, "Lden") == [["north", *lden_cells, *expected_cells]]


@pytest.mark.usefixtures("skip_figure_rendering")
def test_lden_requires_all_periods_and_local_time():
    run_cli("report", write_recordings([datetime(2024, 5, 1, 1)], HOUR_S), "--excerpts", 0, "-o", "report.html")
    assert "north - 4% - 0% - 0% -40.0 12% " in read_visible_text("report.html")
    assert "Clipped" not in read_visible_text("report.html")
    table = write_recordings([datetime(2024, 5, 1, 1, tzinfo=UTC)], HOUR_S, clipped=0.12)
    run_cli("report", table, "--excerpts", 0, "-o", "report.html")
    assert "no Lden for north: it requires local time" in read_visible_text("report.html")
    assert re.search("LAmax Clipped north .* -40.0 - - - 12% ", read_visible_text("report.html"))


@pytest.mark.parametrize("periods", ["7,19", "7,23,19", "7,7,23", "7:30,19,23", "7,19,25", ""])
def test_invalid_lden_periods_are_rejected(periods):
    line = run_expecting_error("report", "t.csv", "--lden-periods", periods, "-o", "r.html", exit_code=2)
    assert "such as 7,19,23" in line
