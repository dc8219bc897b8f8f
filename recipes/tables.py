"""Print the scores that a script in this directory saved, next to the papers' results.

usage: tables.py han2016|han2016-widths|dcase2013|han2017 SCORES_DIRECTORY
       tables.py background-views FRONTEND_JSON
"""

import json
import sys
from pathlib import Path

SYSTEMS_2016 = {  # name: (title, the paper's accuracy of a single model, and of the ensemble)
    "gmm": ("MFCC + GMM", 0.725, None),
    "dnn": ("DNN", 0.728, None),
    "static": ("Static", 0.778, 0.786),
    "stack": ("MWFD stack, S1", 0.761, 0.784),
    "spread-s1": ("MWFD spread, S1", 0.814, 0.820),
    "spread-s2": ("MWFD spread, S2", 0.820, 0.831),
}
SYSTEMS_DCASE_2013 = {
    name: (title, 0.69 if name in ("static", "spread-s2") else None, None)
    for name, (title, _, _) in SYSTEMS_2016.items()
}
SYSTEMS_WIDTHS = {name: SYSTEMS_2016[name] for name in ("static", "spread-s1", "spread-s2")} | {
    "narrow-s1": ("Narrow spread, S1", None, None),
    "narrow-s2": ("Narrow spread, S2", None, None),
}
RECALLS_2016 = {  # class: the paper's recall for (baseline, static, MWFD)
    "beach": (0.693, 0.763, 0.868),
    "bus": (0.796, 0.809, 0.875),
    "cafe/restaurant": (0.832, 0.784, 0.731),
    "car": (0.872, 0.935, 0.935),
    "city_center": (0.855, 0.801, 0.898),
    "forest_path": (0.810, 0.952, 0.988),
    "grocery_store": (0.650, 0.847, 0.808),
    "home": (0.821, 0.781, 0.806),
    "library": (0.504, 0.847, 0.897),
    "metro_station": (0.947, 1.000, 1.000),
    "office": (0.986, 0.879, 0.958),
    "park": (0.139, 0.264, 0.328),
    "residential_area": (0.777, 0.740, 0.838),
    "train": (0.336, 0.505, 0.662),
    "tram": (0.854, 0.881, 0.898),
}
VIEWS_2017 = {
    "baseline": ("Baseline", 0.748),
    "mono": ("Mono", 0.844),
    "lr": ("LR", 0.871),
    "ms": ("MS", 0.879),
    "hpss": ("HPSS", 0.869),
}
# (kernel duration in s, kernel bands): the paper's accuracy
BACKGROUNDS_2017 = {(0.5, 1): 0.801, (1, 1): 0.805, (2, 1): 0.816, (0.5, 11): 0.861, (1, 11): 0.856, (2, 11): 0.843}
ENSEMBLES_2017 = {
    "mean": ("Mean ensemble", 0.917),
    "selection": ("Selection, on the other folds", None),
    "selection-in-sample": ("Selection, on the test labels", 0.919),
}
CLAIMS_2016 = {  # "system.baseline": (title, the paper's accuracy difference)
    "spread-s1-single.static-single": ("Spread over static", 0.036),
    "spread-s1-single.stack-single": ("Spread over stack", 0.053),
    "spread-s2-single.spread-s1-single": ("S2 over S1", 0.006),
    "spread-s2-single.gmm-single": ("Spread with S2 over the GMM", 0.095),
    "static.static-single": ("Ensemble over one seed, static", 0.008),
    "spread-s2.spread-s2-single": ("Ensemble over one seed, spread with S2", 0.011),
}
CLAIMS_WIDTHS = {
    "spread-s1-single.static-single": CLAIMS_2016["spread-s1-single.static-single"],
    "spread-s2-single.static-single": ("Spread with S2 over static", 0.042),
    "narrow-s1-single.static-single": ("Narrow spread over static", None),
    "narrow-s2-single.static-single": ("Narrow spread with S2 over static", None),
    "narrow-s1-single.spread-s1-single": ("Narrow spread over spread", None),
}


def format_cell(value: object) -> str:
    return f"{value:.3f}" if isinstance(value, float) else str(value or "")


def format_interval(interval: list[float] | None, number_format: str = ".3f") -> str:
    return " to ".join(format(bound, number_format) for bound in interval or [])


def get_score_cells(system_scores: dict, key: str) -> list:
    """Return the score `key` and its formatted interval. `system_scores` is an output of `evaluate --json`."""
    return [system_scores[key], format_interval(system_scores["intervals"][key])]


def print_table(title: str, header: list[str], rows: list[list]) -> None:
    lines = [header, ["---"] * len(header), *(list(map(format_cell, row)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    print(f"\n{title}\n", *("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines), sep="\n")


def print_claims(scores: dict[str, dict], claims: dict[str, tuple[str, float | None]]) -> None:
    """Print the measured accuracy difference for each of the `claims`, which have the form of `CLAIMS_2016`."""
    rows = []
    for name, (title, paper_difference) in claims.items():
        comparison = scores[name]["comparisons"][0]
        interval = format_interval(comparison["interval"], "+.3f")
        paper_cell = "" if paper_difference is None else f"{paper_difference:+.3f}"
        rows.append([title, f"{comparison['difference']:+.3f}", interval, paper_cell])
    print_table("The paper's claims, as paired differences", ["Claim", "Difference", "95% interval", "Paper"], rows)


def print_han2016_systems(table_title: str, scores: dict[str, dict], systems: dict[str, tuple]) -> None:
    """Print the mean accuracy of the seeds and that of their ensemble. `systems` has the form of `SYSTEMS_2016`."""
    rows = []
    for name, (title, paper_single, paper_ensemble) in systems.items():
        single_cells = get_score_cells(scores[f"{name}-single"], "accuracy")
        ensemble_cells = get_score_cells(scores[name], "fold_mean_accuracy")
        rows.append([title, *single_cells, paper_single, *ensemble_cells, paper_ensemble])
    print_table(table_title, ["System", "Single", "95% interval", "Paper", "Ensemble", "95% interval", "Paper"], rows)


def print_han2016_tables(scores: dict[str, dict], is_dcase2013: bool) -> None:
    """Print Tables II to IV and the claims. `scores` maps each file's stem to its output of `evaluate --json`."""
    if is_dcase2013:
        print_han2016_systems("Figure 5", scores, SYSTEMS_DCASE_2013)
    else:
        print_han2016_systems("Tables II and III", scores, SYSTEMS_2016)

    rows = []
    for label in scores["gmm"]["classes"]:
        paper_recalls = [None] * 3 if is_dcase2013 else RECALLS_2016.get(label, [None] * 3)
        recalls = [scores[name]["classes"][label]["recall"] for name in ("gmm", "static", "spread-s2")]
        rows.append([label, *(value for pair in zip(recalls, paper_recalls) for value in pair)])
    print_table("Table IV", ["Class", "GMM", "Paper", "Static", "Paper", "MWFD", "Paper"], rows)
    claims = {name: (title, None) for name, (title, _) in CLAIMS_2016.items()} if is_dcase2013 else CLAIMS_2016
    print_claims(scores, claims)


def print_han2017_tables(scores: dict[str, dict]) -> None:
    """Print Table 1 and the claims. `scores` maps each file's stem to its output of `evaluate --json`."""
    # The names are bs-FRAMESxBANDS. Sorting by (bands, frames) gives the order of `BACKGROUNDS_2017`.
    background_names = sorted(
        (name for name in scores if name.startswith("bs-") and "." not in name),
        key=lambda name: [int(size) for size in reversed(name.removeprefix("bs-").split("x"))],
    )
    background_systems = {
        name: (f"BS {duration_s} s x {band_count} ({name})", paper_accuracy)
        for name, ((duration_s, band_count), paper_accuracy) in zip(background_names, BACKGROUNDS_2017.items())
    }
    systems = VIEWS_2017 | background_systems | ENSEMBLES_2017
    rows = [
        [title, *get_score_cells(scores[name], "fold_mean_accuracy"), paper_accuracy]
        for name, (title, paper_accuracy) in systems.items()
        if name in scores
    ]
    header = ["System", "Accuracy", "95% interval", "Paper"]
    print_table("Table 1 (the paper's results are for TUT 2017)", header, rows)

    claims = {}
    for narrow_name, wide_name, (duration_s, _) in zip(background_names[:3], background_names[3:], BACKGROUNDS_2017):
        paper_difference = systems[wide_name][1] - systems[narrow_name][1]
        claims[f"{wide_name}.{narrow_name}"] = f"11 bands over 1 band, at {duration_s} s", paper_difference
    paper_selection_accuracy = systems["selection-in-sample"][1]  # the paper selects on the test labels
    for name, (title, paper_accuracy) in systems.items():
        if f"selection.{name}" in scores:
            claims[f"selection.{name}"] = f"Selection over {title}", paper_selection_accuracy - paper_accuracy
    print_claims(scores, claims)


def print_background_views(frontend: dict) -> None:
    """Print the views whose kernels have the paper's durations, as odd frame counts at the rate of `frontend`."""
    frame_rate = frontend.get("sample_rate", 44100) / frontend.get("hop_length", 1024)
    print(*(f"bs:{int(frame_rate * duration_s) // 2 * 2 + 1}x{bands}" for duration_s, bands in BACKGROUNDS_2017))


if __name__ == "__main__":
    command = sys.argv[1]
    path = Path(sys.argv[2])
    if command == "background-views":
        print_background_views(json.loads(path.read_text()))
    else:
        saved_scores = {file.stem: json.loads(file.read_text()) for file in path.glob("*.json")}
        if command == "han2017":
            print_han2017_tables(saved_scores)
        elif command == "han2016-widths":
            print_han2016_systems("Delta widths 3, 11, 19 (spread) and 3, 5, 9 (narrow)", saved_scores, SYSTEMS_WIDTHS)
            print_claims(saved_scores, CLAIMS_WIDTHS)
        else:
            print_han2016_tables(saved_scores, is_dcase2013=command == "dcase2013")
