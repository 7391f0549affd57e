"""Under partial observability the best policy can be stochastic, and REINFORCE finds it.

Usage: python -m examples.lessons.short_corridor
"""

from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.optimize import minimize_scalar

import reinforce

from .plotting import make_figure, run_lesson
from .problems import ShortCorridor, compute_corridor_return

INITIAL_PROBABILITIES = [0.1, 0.9]  # of going right
UPDATE_COUNT = 100
ARGS = reinforce.Args(num_envs=128, gamma=1.0, estimator="to-go", learning_rate=0.01)


def find_best_probability() -> float:
    return minimize_scalar(lambda p: -compute_corridor_return(p), bounds=(0, 1)).x


def train_policy(initial_probability: float, seed: int) -> list[float]:
    """Return the probability of going right at the start and after each update."""
    reinforce.seed_generators(seed, 0)
    envs = [gym.wrappers.FlattenObservation(ShortCorridor()) for _ in range(ARGS.num_envs)]
    agent = reinforce.Agent(envs[0], ARGS)
    agent.actor.net = layer = torch.nn.Linear(1, 2)  # the observation is constant, so the biases are the policy
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor([1 - initial_probability, initial_probability]).log()
    optimizer: Any = torch.optim.SGD([layer.bias])
    logger: Any = SimpleNamespace(log_step=lambda info: None)
    probabilities = [initial_probability]
    for update in range(UPDATE_COUNT):
        optimizer.param_groups[0]["lr"] = (1 - update / UPDATE_COUNT) * ARGS.learning_rate
        reinforce.update_agent(agent, optimizer, reinforce.collect_episodes(agent, envs, logger), ARGS)
        probabilities.append(layer.bias.softmax(0)[1].item())
    return probabilities


def plot_lesson() -> Figure:
    figure, (left, right) = make_figure("The short corridor's best policy is stochastic, and REINFORCE finds it", 2)
    best = find_best_probability()
    print(f"The best probability is {best:.3f}, with the return {compute_corridor_return(best):.2f}")
    grid = np.linspace(0.04, 0.98, 200)
    left.plot(grid, [compute_corridor_return(p) for p in grid], color="C2")
    left.axvline(best, color="black", linestyle=":")
    right.axhline(best, color="black", linestyle=":", label=f"optimum, p = {best:.3f}")
    for initial_probability in INITIAL_PROBABILITIES:
        probabilities = train_policy(initial_probability, seed=1)
        right.plot(probabilities, label=f"from p = {initial_probability}")
        print(f"From {initial_probability}, REINFORCE ends at {probabilities[-1]:.3f}")
    left.set(xlim=(0, 1), ylim=(-80, 0), xlabel="probability p of going right", ylabel="expected return J")
    right.set(ylim=(0, 1), xlabel="update", ylabel="probability p of going right")
    right.legend(loc="lower right")
    return figure


if __name__ == "__main__":
    run_lesson(plot_lesson)
