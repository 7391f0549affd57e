"""The contrasts, tables and picture of the study."""

from collections.abc import Callable
from operator import sub
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from common_lib.markdown import format_table
from common_lib.records import Record
from report_lib.cells import Cells, format_cell, format_failures, get_scores
from report_lib.plots import plot_intervals
from report_lib.statistics import Estimate, estimate_statistic
from tricks_lib.settings import ABLATED_ENV_IDS, BASELINE_ROW, ENV_IDS, PUBLISHED, ROWS, SWITCHES

PAIRS = (
    ("PPO", "TRPO"),
    ("PPO", "PPO-M"),
    ("TRPO+", "TRPO"),
    ("PPO", "TRPO+"),
    ("PPO-M", "TRPO"),
    ("PPO-M", "no tricks"),
)


def compute_tricks_minus_clipping(ppo: Any, ppo_m: Any, trpo: Any) -> Any:
    """PPO's gain over TRPO has two parts, split at PPO-M. Positive if the tricks' part is the larger."""
    return (ppo - ppo_m) - (ppo_m - trpo)


def compute_tricks_minus_algorithm(ppo: Any, ppo_m: Any, trpo: Any, trpo_plus: Any) -> Any:
    """Their ACLI minus their AAI: the larger effect of adding the tricks, minus the larger of changing algorithm."""
    return np.maximum(abs(ppo - ppo_m), abs(trpo_plus - trpo)) - np.maximum(abs(ppo - trpo_plus), abs(ppo_m - trpo))


CONTRASTS: list[tuple[str, Callable[..., Any], tuple[str, ...]]] = [  # name, and a function of these rows' means
    *((" minus ".join(pair), sub, pair) for pair in PAIRS),
    ("tricks minus clipping", compute_tricks_minus_clipping, ("PPO", "PPO-M", "TRPO")),
    ("tricks minus algorithm", compute_tricks_minus_algorithm, ("PPO", "PPO-M", "TRPO", "TRPO+")),
]


def estimate_from_means(contrast: Callable[..., Any], *cells: list[Record]) -> Estimate:
    """A function of the cells' mean scores. It is undetermined while a cell has fewer than two seeds."""
    scores = [get_scores(runs) for runs in cells]
    if min(map(len, scores)) < 2:
        return Estimate()
    return estimate_statistic(lambda *samples: contrast(*(sample.mean(-1) for sample in samples)), scores)


def format_contrast(estimate: Estimate) -> str:
    return "" if np.isnan(estimate.value) else "**{:+.0f}** [{:+.0f}, {:+.0f}]".format(*estimate)


def format_tables(cells: Cells) -> str:
    scores, contrasts = [], []
    for row in ROWS:
        scores.append([row, *(format_cell(cells[row, env_id]) for env_id in ENV_IDS)])
        if row in PUBLISHED:
            scores.append([f"{row}, published", *("{} [{}, {}]".format(*score) for score in PUBLISHED[row])])
    for name, contrast, rows in CONTRASTS:
        measured = [estimate_from_means(contrast, *(cells[row, env_id] for row in rows)) for env_id in ENV_IDS]
        contrasts.append([name, *map(format_contrast, measured)])
        if all(row in PUBLISHED for row in rows):
            published = contrast(*(np.array(PUBLISHED[row])[:, 0] for row in rows))
            contrasts.append([f"{name}, published", *(f"{difference:+}" for difference in published)])
    ablations = [
        [row, *(format_cell(cells[row, env_id]) for env_id in ABLATED_ENV_IDS)] for row in (BASELINE_ROW, *SWITCHES)
    ]
    tables = (
        format_table(["score", *ENV_IDS], scores),
        format_table(["difference", *ENV_IDS], contrasts),
        format_table(["ppo.py", *ABLATED_ENV_IDS], ablations),
    )
    return "\n".join(tables) + format_failures(cells)


def plot_ablations(cells: Cells) -> Figure:
    panels = {
        env_id: [estimate_from_means(sub, cells[switch, env_id], cells[BASELINE_ROW, env_id]) for switch in SWITCHES]
        for env_id in ABLATED_ENV_IDS
    }
    labels = [f"--{switch}" for switch in SWITCHES]
    return plot_intervals(labels, panels, f"change in score from {BASELINE_ROW}", null_value=0)
