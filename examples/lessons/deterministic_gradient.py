"""As a Gaussian policy's noise shrinks, its gradient tends to the deterministic one, but its estimate gets noisier.

An episode has one action a ~ N(mu, sigma^2), and the return Q(a) plus noise.

Usage: python -m examples.lessons.deterministic_gradient
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

import ddpg

from .plotting import make_figure, run_lesson

MU = 0.0
RETURN_STD = 0.3  # stands for the randomness of all later rewards
SIGMAS = np.geomspace(0.01, 2, 100)
NOISE, QUADRATURE_WEIGHTS = np.polynomial.hermite_e.hermegauss(100)  # for expectations over N(0, 1)


def compute_q_values(actions: Tensor) -> Tensor:
    return torch.exp(-((actions - 1) ** 2) / 2)


def compute_deterministic_gradient() -> float:
    """Return the gradient that ddpg.py follows if its critic is exact."""
    mu = torch.tensor([MU], requires_grad=True)
    agent: Any = SimpleNamespace(actor=lambda obs: mu, critic=lambda obs, actions: compute_q_values(actions))
    batch: Any = SimpleNamespace(obs=None)
    optimizer: Any = torch.optim.SGD([mu], lr=1.0)  # so that the step equals the gradient
    ddpg.update_actor(agent, optimizer, batch, reward_scale=1.0)
    return mu.item() - MU


def analyze_stochastic_gradient(sigma: float, return_std: float) -> tuple[float, float]:
    """Return the mean and the standard deviation of d log pi(a) / d mu * (return - V), by quadrature."""
    probabilities = QUADRATURE_WEIGHTS / QUADRATURE_WEIGHTS.sum()
    q_values = compute_q_values(torch.tensor(MU + sigma * NOISE)).numpy()
    advantages = q_values - probabilities @ q_values  # with the exact baseline V
    scores = NOISE / sigma  # d log pi(a) / d mu = (a - mu) / sigma^2
    mean = probabilities @ (scores * advantages)
    second_moment = probabilities @ (scores**2 * (advantages**2 + return_std**2))
    return mean, np.sqrt(second_moment - mean**2)


def plot_lesson() -> Figure:
    title = "As σ shrinks, the stochastic gradient nears the deterministic one, but is noisier"
    figure, (left, right) = make_figure(title, 2)
    gradient = compute_deterministic_gradient()
    print(f"deterministic gradient: {gradient:.3f}")
    for sigma in (1, 0.1, 0.01):
        mean, std = analyze_stochastic_gradient(sigma, RETURN_STD)
        print(f"sigma {sigma}: mean {mean:.3f}, standard deviation {std:.2f}")
    means, stds = np.transpose([analyze_stochastic_gradient(sigma, RETURN_STD) for sigma in SIGMAS])
    left.semilogx(SIGMAS, means, label="stochastic gradient")
    left.axhline(gradient, color="black", linestyle=":", label="deterministic gradient dQ/da")
    right.loglog(SIGMAS, stds, label="stochastic, from the sampled return")
    right.loglog(SIGMAS, [analyze_stochastic_gradient(s, 0)[1] for s in SIGMAS], "--", label="stochastic, from exact Q")
    left.set(xlabel="standard deviation σ of the policy", ylabel="mean of the estimate")
    right.set(xlabel="standard deviation σ of the policy", ylabel="standard deviation of one sample")
    right.set(title="The deterministic gradient has no such noise", ylim=(0.1, 200))
    left.legend(loc="lower left")
    right.legend(loc="upper right")
    return figure


if __name__ == "__main__":
    run_lesson(plot_lesson)
