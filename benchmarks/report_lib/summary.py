"""Summaries of a grid across its tasks."""

from itertools import combinations

import numpy as np
from matplotlib.figure import Figure

from common_lib.markdown import format_table
from report_lib.cells import Cells, get_rows_and_env_ids, get_scores
from report_lib.plots import plot_intervals
from report_lib.statistics import (
    Estimate,
    compute_improvement_probability,
    compute_interquartile_mean,
    estimate_statistic,
)

type Scores = dict[str, dict[str, np.ndarray]]  # row -> environment -> the normalised score of each finished run


def normalize_scores(cells: Cells) -> Scores:
    """Map each task's lowest run to 0 and its highest to 1, which needs no reference scores."""
    rows, env_ids = get_rows_and_env_ids(cells)
    normalized: Scores = {row: {} for row in rows}
    for env_id in env_ids:
        by_row = {row: scores for row in rows if (scores := get_scores(cells.get((row, env_id), []))).size}
        pooled = np.concatenate([[], *by_row.values()])
        for row, scores in by_row.items():
            normalized[row][env_id] = (scores - pooled.min()) / np.ptp(pooled) if np.ptp(pooled) else 0 * scores + 0.5
    return normalized


def estimate_interquartile_means(scores: Scores) -> dict[str, Estimate]:
    """Only for the rows that have every task, since means over different tasks are not comparable."""
    task_count = len(set().union(*scores.values()))
    return {
        row: estimate_statistic(compute_interquartile_mean, list(by_task.values()))
        for row, by_task in scores.items()
        if by_task and len(by_task) == task_count
    }


def estimate_improvements(scores: Scores) -> dict[tuple[str, str], Estimate]:
    """The probability that the first row beats the second, over the tasks that both have."""
    estimates = {}
    for first, second in combinations(scores, 2):
        shared_tasks = [env_id for env_id in scores[first] if env_id in scores[second]]
        if samples := [scores[row][env_id] for env_id in shared_tasks for row in (first, second)]:
            value, low, high = estimate_statistic(compute_improvement_probability, samples)
            estimates[first, second] = Estimate(value, low, high)
            estimates[second, first] = Estimate(1 - value, 1 - high, 1 - low)
    return estimates


def format_summary(cells: Cells) -> str:
    scores = normalize_scores(cells)
    means = estimate_interquartile_means(scores)
    improvements = estimate_improvements(scores)
    mean_lines, improvement_lines = [], []
    for number, row in enumerate(scores, 1):
        label = f"{number}. `{row}`"
        failure_count = sum("error" in run for (name, _), runs in cells.items() if name == row for run in runs)
        mean = means[row].format(".2f") if row in means else "lacks a task"
        mean_lines.append([label, mean, str(len(scores[row])), str(failure_count)])
        improvement_lines.append(
            [label, *(improvements.get((row, other), Estimate()).format(".2f") for other in scores)]
        )
    return "\n".join(
        [
            "Interquartile mean (IQM) of the scores, with each task's lowest run at 0 and its highest at 1:\n",
            format_table(["", "IQM", "tasks", "failed runs"], mean_lines),
            "Probability that a run of the row scores above a run of the column, averaged over their shared tasks:\n",
            format_table(["", *(str(index + 1) for index in range(len(scores)))], improvement_lines),
        ]
    )


def plot_summary(cells: Cells) -> Figure | None:
    """None if no row has every task."""
    if not (means := estimate_interquartile_means(normalize_scores(cells))):
        return None
    rows = sorted(means, key=lambda row: -means[row].value)
    return plot_intervals(rows, {"interquartile mean": [means[row] for row in rows]}, "normalised score")
