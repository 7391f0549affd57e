"""Causality and baselines keep the mean of the gradient estimate, and reduce its variance.

Usage: python -m examples.lessons.gradient_variance
"""

import numpy as np
from matplotlib.figure import Figure

import reinforce

from .plotting import make_figure, run_lesson
from .problems import ACTIONS, PROBABILITIES, REWARDS, STATE_COUNT, STATES, compute_moments, estimate_gradients

TRAINING_EPISODE_COUNT = 100  # the baselines are fitted to this many earlier episodes


def compute_weights(reward_offset: float) -> dict[str, np.ndarray]:
    """Return each estimator's weights of grad log pi(a_t|s_t), indexed by [episode, t]."""
    rewards = REWARDS[STATES, ACTIONS] + reward_offset
    episodes = [list(zip(*columns, strict=True)) for columns in zip(STATES, ACTIONS, rewards, strict=True)]
    whole_returns, returns = (
        np.array([reinforce.compute_returns(episode, args) for episode in episodes])
        for args in (reinforce.Args(gamma=1.0, estimator="episode"), reinforce.Args(gamma=1.0, estimator="to-go"))
    )
    indices = np.random.default_rng(0).choice(len(episodes), TRAINING_EPISODE_COUNT, p=PROBABILITIES)
    # The mean of the sampled returns minimizes the squared error: over all steps for b, and per state for V(s).
    constant = returns[indices].mean()
    values = np.array([returns[indices][STATES[indices] == state].mean() for state in range(STATE_COUNT)])
    return {
        "whole return": whole_returns,
        "reward-to-go": returns,
        "constant baseline": returns - constant,
        "learned baseline": returns - values[STATES],
    }


def compute_variances(reward_offset: float) -> dict[str, float]:
    all_weights = compute_weights(reward_offset)
    return {name: compute_moments(estimate_gradients(weights))[1] for name, weights in all_weights.items()}


def plot_lesson() -> Figure:
    figure, (left, right) = make_figure("Causality and baselines reduce the variance of the gradient", 2)
    variances = compute_variances(0)
    labels = [name.replace(" ", "\n").replace("-to", "-\nto") for name in variances]
    left.bar_label(left.bar(labels, variances.values(), color=["C0", "C1", "C2", "C3"]), fmt="%.1f")
    left.set(title="The original rewards", xlabel="estimator", ylabel="variance of one episode's estimate")
    offsets = np.linspace(-10, 10, 101)
    rows = [compute_variances(offset) for offset in offsets]
    for name in variances:
        right.semilogy(offsets, [row[name] for row in rows], label=name)
        print(f"{name}: variance {variances[name]:.1f}, and {rows[-1][name]:.1f} with reward_offset {offsets[-1]:g}")
    right.set(title="Shifted rewards", xlabel="constant added to every reward", ylabel="variance (log scale)")
    right.set_ylim(top=20_000)  # leaves room for the legend
    right.legend(loc="upper center", ncols=2, fontsize="small")
    return figure


if __name__ == "__main__":
    run_lesson(plot_lesson)
