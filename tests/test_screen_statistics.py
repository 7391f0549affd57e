"""A screen's design and estimates, on synthetic scores with known effects."""

import numpy as np
import pytest
from scipy import stats

from report_lib.effects import estimate_effects
from report_lib.screen import group_screens, report_screen
from sweep_lib.design import draw_design
from sweep_lib.factors import parse_factor


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gae_lambda=0.9,0.95", (("--gae-lambda=0.9",), ("--gae-lambda=0.95",))),
        ("norm-obs", (("--no-norm-obs",), ("--norm-obs",))),
        ("no-tanh", (("--tanh",), ("--no-tanh",))),
        ("a=1 no-b vs defaults", (("--a=1", "--no-b"), ())),
        ("""k='{"x": 1, "y": 2}' vs k={}""", (('--k={"x": 1, "y": 2}',), ("--k={}",))),
    ],
)
def test_factor_notation(text, expected):
    assert parse_factor(text) == expected


@pytest.mark.parametrize(
    ("run_count", "factor_count", "task_count"), [(60, 14, 5), (30, 12, 5), (24, 8, 2), (12, 7, 1)]
)
def test_the_design_is_balanced_nearly_orthogonal_and_reproducible(run_count, factor_count, task_count):
    tasks, levels = draw_design(run_count, factor_count, task_count, seed=1)
    for task in range(task_count):
        assert (2 * task_count * levels[tasks == task].sum(0) == run_count).all()
    variance_inflation = np.linalg.inv(np.corrcoef(levels.T)).diagonal()
    assert variance_inflation.max() < 1.15
    np.testing.assert_array_equal(levels, draw_design(run_count, factor_count, task_count, seed=1)[1])


@pytest.mark.parametrize("run_count", [16, 48])  # with and without a separate model for each task
def test_known_effects_are_recovered_in_any_units(run_count):
    tasks, levels = draw_design(run_count, 4, 2, seed=1)
    true_effects = np.array([[3, -2, 0, 1], [3, -2, 0, -1]])  # the last factor's effect cancels over the tasks
    scores = (true_effects[tasks] * levels).sum(1) + np.random.default_rng(0).normal(0, 0.05, run_count)
    effects = estimate_effects(tasks.astype(str), levels, scores * np.array([1000, 1e-6])[tasks] - 500 * (tasks == 0))
    expected = true_effects / [[scores[tasks == task].std(ddof=1)] for task in (0, 1)]
    np.testing.assert_allclose([effect.value for effect in effects.overall], expected.mean(0), atol=0.04)
    for task in (0, 1):
        np.testing.assert_allclose([effect.value for effect in effects.by_task[str(task)]], expected[task], atol=0.04)
    assert [effect.excludes(0) for effect in effects.overall[:2]] == [True, True]


def test_one_factor_on_one_task_is_students_t_interval():
    levels = np.repeat([0, 1], 5)
    scores = np.random.default_rng(0).normal(size=10) + levels
    (effect,) = estimate_effects(np.full(10, "A"), levels[:, None], scores).overall
    expected = stats.ttest_ind(scores[5:], scores[:5]).confidence_interval()
    np.testing.assert_allclose(np.array(effect[1:]) * scores.std(ddof=1), expected, atol=1e-6)


@pytest.mark.parametrize(("run_count", "factor_count", "task_count"), [(60, 10, 5), (48, 6, 2)])
@pytest.mark.parametrize("is_gaussian", [True, False])
def test_a_factor_without_effect_is_significant_one_time_in_twenty(run_count, factor_count, task_count, is_gaussian):
    rng = np.random.default_rng(0)
    tasks, levels = draw_design(run_count, factor_count, task_count, seed=1)
    overall, by_task = [], []
    for _ in range(1000 // (factor_count - 2)):
        skewed_noise = rng.exponential(size=run_count) * (1 + levels[:, 0]) * (1 + tasks % 2)
        scores = 2 * levels[:, 0] - levels[:, 1] + (rng.normal(size=run_count) if is_gaussian else skewed_noise)
        finished = rng.random(run_count) > 0.03
        effects = estimate_effects(tasks[finished].astype(str), levels[finished], (scores * 10.0**tasks)[finished])
        overall += [effect.excludes(0) for effect in effects.overall[2:]]
        by_task += [effect.excludes(0) for task_effects in effects.by_task.values() for effect in task_effects[2:]]
    assert np.mean(overall) == pytest.approx(0.05, abs=0.02)  # three standard errors
    assert np.mean(by_task) == pytest.approx(0.05, abs=0.02)


def make_screen_runs(get_outcome, code="0"):
    runs = []
    for seed, (task, levels) in enumerate(zip(*draw_design(24, 2, 2, seed=1), strict=True)):
        screen = {"flags": "", "factors": [["--a=0", "--a=1"], ["--b=0", "--b=1"]], "levels": levels.tolist()}
        run = dict(script="s.py", env_id="AB"[task], seed=seed, command=f"run {seed}", code=code, screen=screen)
        runs.append(run | get_outcome(seed, task, levels))
    return runs


def format_screen(get_outcome):
    (cells,) = group_screens(make_screen_runs(get_outcome))
    return report_screen(cells)[0]


def test_a_level_that_always_fails_has_no_effect_but_shows_its_failures():
    text = format_screen(lambda seed, task, levels: {"error": "diverged"} if levels[0] else {"score": seed})
    assert "| `a=0 -> 1` |  |  |  | 0 -> 12 |" in text and text.count("diverged") == 12


def test_a_task_with_equal_scores_is_left_out():
    text = format_screen(lambda seed, task, levels: {"score": 500 if task else 7 * levels[1]})
    assert "| factor | overall | A |\n" in text and "two different scores: B." in text
    assert text.count("**") == 4 and "| `b=0 -> 1` | **+1.91 [" in text  # rounding error is not an effect of a


def test_a_screen_with_no_finished_run_is_reported():
    assert "0 of 24 runs finished" in format_screen(lambda *_: {"error": "did not finish"})


def test_runs_of_different_code_are_separate_screens():
    runs = [run for code in "01" for run in make_screen_runs(lambda seed, *_: {"score": seed}, code)]
    runs = [run for run in runs if (run["code"], run["env_id"]) != ("1", "B")]
    assert [{run["code"] for cell in cells.values() for run in cell} for cells in group_screens(runs)] == [{"0"}, {"1"}]
