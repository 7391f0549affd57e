"""The effects of two-level factors on scores, by least squares."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from report_lib.statistics import Estimate

MIN_TASK_RESIDUAL_DEGREES = 6  # with fewer, a separate model for each task gives wider intervals than a shared one
TOLERANCE = 1e-8


class Effects(NamedTuple):
    """An estimate for each factor, in standard deviations of a task's scores."""

    overall: list[Estimate]
    by_task: dict[str, list[Estimate]]


def build_model_matrix(indicators: np.ndarray, levels: np.ndarray, is_task_specific: np.ndarray) -> np.ndarray:
    """An intercept for each task, and a coefficient for each factor: one in all, or one for each task."""
    interactions = indicators[:, :, None] * levels[:, None, is_task_specific]
    return np.hstack([indicators, levels[:, ~is_task_specific], interactions.reshape(len(levels), -1)])


def estimate_contrast(matrix: np.ndarray, scores: np.ndarray, contrast: np.ndarray) -> Estimate:
    """contrast . coefficients, with the HC2 standard error and the degrees of freedom of Bell and McCaffrey.

    The noise differs between tasks and between levels, so a pooled variance would give the wrong coverage.
    """
    inverse = np.linalg.pinv(matrix, TOLERANCE)
    weights = contrast @ inverse
    if not np.allclose(weights @ matrix, contrast):  # failed runs left the contrast confounded
        return Estimate()
    value = weights @ scores
    residual_matrix = np.eye(len(scores)) - matrix @ inverse
    residual_variances = residual_matrix.diagonal()
    if (abs(weights[residual_variances < TOLERANCE]) > TOLERANCE).any():  # it rests on a run with no residual
        return Estimate(value)
    variance_weights = weights**2 / residual_variances.clip(min=TOLERANCE)
    variance = variance_weights @ (residual_matrix @ scores) ** 2
    degrees = (weights @ weights) ** 2 / (variance_weights @ residual_matrix**2 @ variance_weights)
    margin = stats.t.ppf(0.975, degrees) * np.sqrt(variance) + TOLERANCE  # rounding error alone is not an effect
    return Estimate(value, value - margin, value + margin)


def estimate_effects(env_ids: np.ndarray, levels: np.ndarray, scores: np.ndarray) -> Effects:
    """From each run's task, levels (0 or 1) and raw score. A task whose scores are all equal is left out."""
    factor_count = levels.shape[1]
    tasks = [str(task) for task in np.unique(env_ids) if np.ptp(scores[env_ids == task])]
    if not tasks:
        return Effects([Estimate()] * factor_count, {})
    indicators = np.concatenate([np.tile(np.array(tasks) == task, (sum(env_ids == task), 1)) for task in tasks])
    levels = np.concatenate([levels[env_ids == task] for task in tasks])
    scores = np.concatenate([stats.zscore(scores[env_ids == task], ddof=1) for task in tasks])
    fits_each_task = indicators.sum(0).min() >= factor_count + 1 + MIN_TASK_RESIDUAL_DEGREES

    def estimate_effect(is_factor: np.ndarray, task_weights: np.ndarray, is_task_specific: np.ndarray) -> Estimate:
        second, first = (
            build_model_matrix(task_weights[None], level * is_factor[None], is_task_specific)[0] for level in (1, 0)
        )
        return estimate_contrast(build_model_matrix(indicators, levels, is_task_specific), scores, second - first)

    factor_masks = np.eye(factor_count, dtype=bool)
    equal_weights = np.full(len(tasks), 1 / len(tasks))
    overall = [estimate_effect(mask, equal_weights, np.full(factor_count, fits_each_task)) for mask in factor_masks]
    # A task with few runs borrows the other factors' effects from all tasks.
    by_task = {
        task: [estimate_effect(mask, task_weights, mask | fits_each_task) for mask in factor_masks]
        for task, task_weights in zip(tasks, np.eye(len(tasks)), strict=True)
    }
    return Effects(overall, by_task)
