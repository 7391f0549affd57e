"""The report of a grid: its cells and its summaries across tasks."""

import numpy as np
import pytest
from scipy import stats

from common_lib.records import load_records
from helpers import ROOT
from report_lib.cells import format_score_table, format_time_to_reach, get_variant_label, group_into_cells
from report_lib.statistics import compute_improvement_probability, compute_interquartile_mean, estimate_statistic
from report_lib.summary import format_summary


@pytest.mark.parametrize(
    ("threshold", "expected"), [(5, "3 reached 5 in 20 s"), (8, "2 reached 8 in 30 s"), (9, "1 reached 9")]
)
def test_time_to_a_return_is_a_median_in_which_runs_that_never_get_there_count(threshold, expected):
    runs = [{"seconds": [10, 20, 30], "returns": returns} for returns in ([9, 1, 1], [1, 5, 8], [1, 2, 5])]
    assert format_time_to_reach(runs, threshold) == expected


def test_the_interquartile_mean_is_the_trimmed_mean_with_equal_weight_for_each_task():
    scores = np.random.default_rng(0).exponential(size=(4, 5))
    expected = stats.trim_mean(scores.flatten(), 0.25)
    assert compute_interquartile_mean(*scores) == pytest.approx(expected)
    assert compute_interquartile_mean(np.tile(scores[0], 3), *scores[1:]) == pytest.approx(expected)


def test_the_probability_of_improvement_is_the_mean_mann_whitney_statistic():
    samples = [np.random.default_rng(size).integers(4, size=size) for size in (5, 3, 4, 6)]  # with ties
    expected = [stats.mannwhitneyu(x, y).statistic / len(x) / len(y) for x, y in (samples[:2], samples[2:])]
    assert compute_improvement_probability(*samples) == pytest.approx(np.mean(expected))


def test_the_bootstrap_resamples_seeds_within_tasks():
    assert estimate_statistic(compute_interquartile_mean, [np.zeros(3), np.ones(3)]) == pytest.approx([0.5] * 3)


def test_the_interquartile_means_interval_covers_the_true_value():
    rng = np.random.default_rng(0)
    task_means = np.array([[-1], [0], [1]])
    estimates = [
        estimate_statistic(compute_interquartile_mean, list(task_means + rng.normal(size=(3, 10)))) for _ in range(200)
    ]
    assert 0.88 < np.mean([not estimate.excludes(0) for estimate in estimates]) < 0.99


def test_the_summary_normalises_each_task_and_compares_only_shared_tasks():
    scores = {
        ("a", "Big"): [1000, 1000],
        ("b", "Big"): [3000, 3000],
        ("a", "Negative"): [-2, -2],
        ("b", "Negative"): [-1, -1],
        ("c", "Negative"): [-2, -2],
    }
    cells = {key: [{"score": score} for score in values] for key, values in scores.items()}
    cells["c", "Big"] = [{"error": "it broke"}]
    text = format_summary(cells)
    assert "| 1. `a` | 0.00 [0.00, 0.00] | 2 | 0 |" in text and "| 2. `b` | 1.00 [1.00, 1.00] | 2 | 0 |" in text
    assert "| 3. `c` | lacks a task | 1 | 1 |" in text
    assert "| 1. `a` |  | 0.00 [0.00, 0.00] | 0.50 [0.50, 0.50] |" in text
    assert "| 2. `b` | 1.00 [1.00, 1.00] |  | 1.00 [1.00, 1.00] |" in text


@pytest.mark.parametrize(
    ("study", "directory", "reach"),
    [("mujoco", "", None), ("single-seed", "single-seed", None), ("time-to-result", "time-to-result", 2288)],
)
def test_the_manual_has_the_tables_of_the_committed_runs(study, directory, reach):
    cells = group_into_cells(load_records(ROOT / "benchmarks/results" / study), get_variant_label)
    assert format_score_table(cells, reach) == (ROOT / "docs/results" / directory / "table.md").read_text()
