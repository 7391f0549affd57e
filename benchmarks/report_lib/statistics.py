"""Bootstrap intervals, and the aggregate statistics of Agarwal et al. (2021), https://arxiv.org/abs/2108.13264"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import bootstrap


class Estimate(NamedTuple):
    """A value and its 95% interval. Whatever the data cannot determine is NaN."""

    value: float = np.nan
    low: float = np.nan
    high: float = np.nan

    def excludes(self, null_value: float) -> bool:
        return bool(self.low > null_value or self.high < null_value)

    def format(self, spec: str) -> str:
        if np.isnan(self.value):
            return ""
        return f"{self.value:{spec}}" + ("" if np.isnan(self.low) else f" [{self.low:{spec}}, {self.high:{spec}}]")


def compute_interval(*samples: np.ndarray, statistic: Callable[..., Any] = np.mean) -> tuple[Any, Any]:
    """The 95% percentile bootstrap interval over the first axis. Each sample is a stratum, resampled separately."""
    return bootstrap(samples, statistic, n_resamples=2000, method="percentile", rng=0).confidence_interval


def estimate_statistic(statistic: Callable[..., Any], samples: Sequence[np.ndarray]) -> Estimate:
    """`statistic` reduces the last axis of its arguments. The interval needs two values in every sample."""
    if min(map(len, samples)) < 2:
        return Estimate(statistic(*samples))
    return Estimate(statistic(*samples), *compute_interval(*samples, statistic=lambda *x, axis: statistic(*x)))


def compute_interquartile_mean(*task_scores: np.ndarray) -> np.ndarray:
    """The mean of the middle half of all runs. Each task has the same total weight, whatever its number of seeds."""
    scores = np.concatenate(task_scores, axis=-1)
    seed_counts = [task.shape[-1] for task in task_scores]
    weights = np.repeat(1 / np.array(seed_counts) / len(task_scores), seed_counts)
    quantiles = weights[scores.argsort()].cumsum(-1).clip(0.25, 0.75)
    return (np.sort(scores) * np.diff(quantiles, prepend=0.25)).sum(-1) / 0.5


def compute_improvement_probability(*samples: np.ndarray) -> np.ndarray:
    """P(X > Y) + P(X = Y) / 2, averaged over tasks. `samples` alternates X's and Y's scores, task by task."""
    pairs = zip(samples[::2], samples[1::2], strict=True)
    return np.mean([(np.sign(x[..., :, None] - y[..., None, :]).mean((-2, -1)) + 1) / 2 for x, y in pairs], axis=0)
