"""GAE's lambda trades the bias of a wrong critic against the variance of the sampled rewards.

Usage: python -m examples.lessons.gae_tradeoff
"""

import numpy as np
import torch
from matplotlib.figure import Figure

import actor_critic

from .plotting import make_figure, run_lesson
from .problems import ACTIONS, POLICY, REWARDS, STATE_COUNT, STATES, THREE_STEP_MDP, compute_moments, estimate_gradients

BATCH_SIZE = 32  # episodes per gradient estimate
LAMBDAS = np.linspace(0, 1, 21)
EARLIER_POLICY = np.tile([0.9, 0.1], (STATE_COUNT, 1))
CRITICS = {
    "Good critic: V of the current policy": THREE_STEP_MDP.compute_values(POLICY),
    "Stale critic: V of an earlier policy": THREE_STEP_MDP.compute_values(EARLIER_POLICY),
}


def compute_advantages(values: np.ndarray, gae_lambda: float) -> np.ndarray:
    """Return GAE indexed by [episode, t], from a rollout with one environment for each possible episode."""
    args = actor_critic.Args(num_envs=len(STATES), gamma=1.0, gae_lambda=gae_lambda)
    states, actions = torch.tensor(STATES.T.flatten()), torch.tensor(ACTIONS.T.flatten())
    next_states = states.roll(-args.num_envs)
    terminated = torch.arange(len(states)) >= len(states) - args.num_envs
    rewards = torch.tensor(REWARDS)[states, actions]
    rollout = actor_critic.Rollout(states, actions, rewards, next_states, terminated, terminated)
    critic = torch.tensor(values)
    advantages = actor_critic.compute_gae(rollout, critic[states], critic[next_states], args)
    return advantages.view(-1, args.num_envs).T.numpy()


def compute_errors(values: np.ndarray, gae_lambda: float) -> tuple[float, float]:
    """Return the squared bias and the variance of the gradient estimate from BATCH_SIZE episodes."""
    mean, variance = compute_moments(estimate_gradients(compute_advantages(values, gae_lambda)))
    return ((mean - THREE_STEP_MDP.compute_gradient(POLICY)) ** 2).sum(), variance / BATCH_SIZE


def plot_lesson() -> Figure:
    figure, panels = make_figure("A stale critic moves the best λ away from 0", 2, sharey=True)
    for axes, (name, values) in zip(panels, CRITICS.items(), strict=True):
        squared_biases, variances = np.transpose([compute_errors(values, gae_lambda) for gae_lambda in LAMBDAS])
        errors = squared_biases + variances
        best = errors.argmin()
        axes.plot(LAMBDAS, errors, linewidth=4, label="total error")
        axes.plot(LAMBDAS, variances, "--", label="variance")
        axes.plot(LAMBDAS, squared_biases, ":", label="squared bias")
        axes.plot(LAMBDAS[best], errors[best], "ko", markersize=9, label="smallest total error")
        axes.set(title=name, xlabel="λ (0 is one-step TD, 1 is Monte Carlo)")
        print(f"{name}: error {errors[0]:.3f} at lambda 0 and {errors[-1]:.3f} at lambda 1")
        print(f"    the smallest is {errors[best]:.3f} at lambda {LAMBDAS[best]:.2f}")
    panels[0].set(ylabel="mean squared error of the gradient")
    panels[0].legend(loc="upper left")
    return figure


if __name__ == "__main__":
    run_lesson(plot_lesson)
