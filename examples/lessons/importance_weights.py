"""Importance weights evaluate a policy on another policy's samples, but only if the two policies are close.

A random walk goes right with probability p, and its return is its mean displacement per step, so J = 2p - 1.
The samples come from a policy that goes right with probability q.

Usage: python -m examples.lessons.importance_weights
"""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import binom

from .plotting import make_figure, run_lesson

Q = 0.5
EPISODE_COUNT = 1000
EPISODE_LENGTHS = [2, 5, 20]


class Estimate(NamedTuple):
    mean: float
    error: float  # root mean square error, from EPISODE_COUNT episodes
    effective_sample_size: float  # EPISODE_COUNT / E[w^2]


def analyze_estimate(p: float, episode_length: int) -> Estimate:
    """Return the exact statistics of mean[w * return]. Both factors depend only on the number of right steps."""
    right_counts = np.arange(episode_length + 1)
    left_counts = episode_length - right_counts
    probabilities = binom.pmf(right_counts, episode_length, Q)
    returns = (right_counts - left_counts) / episode_length
    weights = (p / Q) ** right_counts * ((1 - p) / (1 - Q)) ** left_counts  # the product of one ratio per action
    mean = probabilities @ (weights * returns)
    variance = probabilities @ (weights * returns - mean) ** 2
    return Estimate(mean, np.sqrt(variance / EPISODE_COUNT), EPISODE_COUNT / (probabilities @ weights**2))


def plot_lesson() -> Figure:
    figure, (left, right) = make_figure(f"Samples from q = {Q} evaluate p well only if p is close to q", 2)
    grid = np.linspace(0.1, 0.9, 161)
    for length in EPISODE_LENGTHS:
        estimates = [analyze_estimate(p, length) for p in grid]
        left.semilogy(grid, [estimate.error for estimate in estimates], label=f"{length}-step episodes")
        right.plot(grid, [estimate.effective_sample_size for estimate in estimates])
        for p in (Q, 0.6, 0.8):
            _, error, size = analyze_estimate(p, length)
            print(f"episode_length {length}, p {p}: error {error:.3f}, effective sample size {size:.0f}")
    left.set(xlabel="probability p of going right", ylabel="RMS error of the estimate (log scale)")
    right.set(xlabel="probability p of going right", ylabel="effective sample size, in episodes")
    left.legend(loc="upper center")
    return figure


if __name__ == "__main__":
    run_lesson(plot_lesson)
