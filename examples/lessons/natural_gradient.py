"""The plain gradient leads a policy onto a plateau, and the natural gradient does not.

Usage: python -m examples.lessons.natural_gradient
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.special import expit

import npg

from .logit_policy import make_actor
from .plotting import make_figure, run_lesson
from .problems import Mdp

# In state 0, action 0 stops with the reward 1, and action 1 continues to state 1. There, action 1 earns 2.
MDP = Mdp(transitions=np.array([[[0, 0], [0, 1]], [[0, 0], [0, 0]]]), rewards=np.array([[1, 0], [0, 2]]))
INITIAL_THETA = np.array([1.0, -3.0])  # the logits of action 1 in the two states
TARGET_RETURN = 1.99
MAX_UPDATE_COUNT = 300
LEARNING_RATE = 4.0  # gives both methods a first step of about the same length
ARGS = npg.Args(target_kl=0.01, damping=1e-3, cg_steps=2, fisher_fraction=1.0)


def make_policy(theta: np.ndarray) -> np.ndarray:
    return np.column_stack([expit(-theta), expit(theta)])


def compute_return(theta: np.ndarray) -> float:
    return MDP.compute_values(make_policy(theta))[0]


def compute_plain_step(theta: np.ndarray, learning_rate: float) -> np.ndarray:
    return learning_rate * MDP.compute_gradient(make_policy(theta))[:, 1]


def compute_natural_step(theta: np.ndarray) -> np.ndarray:
    policy = make_policy(theta)
    actor = make_actor(theta)
    log_probs = actor(torch.arange(2)).logits  # Categorical normalizes its logits
    objective = (log_probs * torch.tensor(MDP.compute_occupancy(policy) * MDP.compute_advantages(policy))).sum()
    visit_counts = torch.tensor(1000 * MDP.compute_visits(policy)[0]).round().long()  # expected in 1000 episodes
    states = torch.arange(2).repeat_interleave(visit_counts)
    return npg.compute_natural_gradient_step(actor, states, objective, ARGS).numpy()


def compute_path(compute_step: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    path = [INITIAL_THETA]
    while compute_return(path[-1]) < TARGET_RETURN and len(path) <= MAX_UPDATE_COUNT:
        path.append(path[-1] + compute_step(path[-1]))
    return np.array(path)


def plot_lesson() -> Figure:
    figure, (left, right) = make_figure("The natural gradient avoids the plateau that slows the plain gradient", 2)
    grid = np.linspace(-6, 6, 61)
    grid_returns = [[compute_return(np.array([x, y])) for x in grid] for y in grid]
    contours = left.contourf(grid, grid, grid_returns, levels=np.linspace(0, 2, 16), cmap="Greys_r", alpha=0.6)
    figure.colorbar(contours, ticks=[0, 1, 2]).ax.set_title("J")
    plain_path = compute_path(partial(compute_plain_step, learning_rate=LEARNING_RATE))
    for name, path in {"natural": compute_path(compute_natural_step), "plain": plain_path}.items():
        left.plot(*path.T, ".-")
        returns = [compute_return(theta) for theta in path]
        right.plot(returns, label=f"{name} gradient")
        first_step = np.linalg.norm(path[1] - path[0])
        print(f"{name}: first step of length {first_step:.2f}, return {returns[-1]:.3f} after {len(path) - 1} updates")
    left.annotate("start", INITIAL_THETA, xytext=(8, -10), textcoords="offset points", color="white")
    left.set(xlim=(-6, 6), xlabel="logit of continuing in state 0")
    left.set(ylim=(-6, 6), ylabel="logit of earning 2 in state 1")
    right.set(xlabel="update", ylabel="expected return J", ylim=(0, 2.05))
    right.legend(loc="lower center")
    return figure


if __name__ == "__main__":
    run_lesson(plot_lesson)
