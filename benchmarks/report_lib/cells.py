"""The table of scores: a cell for each row (script and flags) and environment."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from common_lib.markdown import format_table
from common_lib.records import Record, select_finished
from report_lib.statistics import compute_interval

type Cells = dict[tuple[str, str], list[Record]]  # (row, environment) -> a run for each seed


def group_into_cells(runs: list[Record], get_label: Callable[[Record], str]) -> Cells:
    """Runs of different code never share a cell: a label that would mix them is split by the code's hash."""
    code_hashes = defaultdict(set)
    for run in runs:
        code_hashes[get_label(run), run["env_id"]].add(run["code"])
    cells: Cells = defaultdict(list)
    for run in sorted(runs, key=lambda run: run["seed"]):
        suffix = f" (code {run['code']})" if len(code_hashes[get_label(run), run["env_id"]]) > 1 else ""
        cells[get_label(run) + suffix, run["env_id"]].append(run)
    return dict(sorted(cells.items()))


def get_variant_label(run: Record) -> str:
    return f"{run['script']} {run['flags']}".strip()


def get_rows_and_env_ids(cells: Cells) -> tuple[list[str], list[str]]:
    return sorted({row for row, _ in cells}), sorted({env_id for _, env_id in cells})


def get_scores(runs: list[Record]) -> np.ndarray:
    return np.array([run["score"] for run in select_finished(runs)])


def format_time_to_reach(runs: list[Record], threshold: float) -> str:
    """The median time of the first point of the curve at `threshold`. A run that never gets there counts as slowest."""
    times = [
        next((time for time, value in zip(run["seconds"], run["returns"], strict=True) if value >= threshold), np.inf)
        for run in runs
    ]
    median = f" in {np.median(times):.0f} s" if np.isfinite(np.median(times)) else ""
    return f"{np.isfinite(times).sum()} reached {threshold:g}{median}"


def format_cell(runs: list[Record], reach: float | None = None) -> str:
    parts = []
    if finished := select_finished(runs):
        scores = get_scores(finished)
        spec = ".0f" if abs(scores.mean()) >= 100 else ".2f"
        parts.append(f"**{scores.mean():{spec}}**")
        if len(scores) > 1:
            parts[0] += " [{:{spec}}, {:{spec}}]".format(*compute_interval(scores), spec=spec)
        if evaluations := [run["evaluation"] for run in finished if run["evaluation"] is not None]:
            parts.append(f"eval {np.mean(evaluations):{spec}}")
        parts.append(f"n={len(scores)}")
        if reach is not None:
            parts.append(format_time_to_reach(finished, reach))
        if len(scores) > 1:
            parts.append(f"worst {scores.min():{spec}} (seed {finished[scores.argmin()]['seed']})")
    if len(finished) < len(runs):
        parts.append(f"**{len(runs) - len(finished)} failed**")
    return ", ".join(parts)


def format_failures(cells: Cells) -> str:
    lines = [f"- `{run['command']}`: {run['error']}\n" for runs in cells.values() for run in runs if "error" in run]
    return "\nFailed:\n\n" + "".join(lines) if lines else ""


def format_score_table(cells: Cells, reach: float | None = None) -> str:
    rows, env_ids = get_rows_and_env_ids(cells)
    lines = [[f"`{row}`", *(format_cell(cells.get((row, env_id), []), reach) for env_id in env_ids)] for row in rows]
    return format_table(["", *env_ids], lines) + format_failures(cells)
