"""Models of the return hold only near the old policy, so TRPO and PPO both limit the step.

Usage: python -m examples.lessons.overshooting
"""

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.special import expit, logit

import npg
import ppo

from .logit_policy import make_actor
from .plotting import make_figure, run_lesson
from .problems import CORRIDOR_MDP, compute_corridor_return, make_corridor_policy

OLD_PROBABILITY = 0.35  # of going right in the short corridor
TARGET_KL = 0.03
CLIP_COEF = 0.25
STEPS = np.linspace(0, 2.5, 251)  # added to the logit of going right


def evaluate_step(step: float) -> dict[str, float]:
    """Return the true change in the return, three predictions of it from the old policy's data, and the KL."""
    old_policy = make_corridor_policy(OLD_PROBABILITY)
    theta = logit([OLD_PROBABILITY])
    probability = expit(theta[0] + step)
    ratio = torch.tensor(make_corridor_policy(probability) / old_policy)
    # Weighted by how often each (s, a) occurs, a sum over the table is the expectation of a sum over an episode.
    advantages = torch.tensor(CORRIDOR_MDP.compute_occupancy(old_policy) * CORRIDOR_MDP.compute_advantages(old_policy))
    obs = torch.tensor([0])
    return {
        "true return": compute_corridor_return(probability) - compute_corridor_return(OLD_PROBABILITY),
        "linear model": step * CORRIDOR_MDP.compute_gradient(old_policy)[:, 1].sum(),
        "importance-weighted surrogate": (ratio * advantages).sum().item(),
        "clipped surrogate": -ppo.compute_policy_loss(ratio, advantages, CLIP_COEF).item() * ratio.numel(),
        "kl": npg.compute_mean_kl(make_actor(theta)(obs), make_actor(theta + step)(obs)).item(),
    }


def compute_curves() -> dict[str, np.ndarray]:
    rows = [evaluate_step(step) for step in STEPS]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def plot_lesson() -> Figure:
    figure, axes = make_figure("A long step loses return while the unclipped models still predict a gain")
    curves = compute_curves()
    limit = STEPS[curves.pop("kl") <= TARGET_KL].max()
    print(f"The KL limit allows a step of {limit:.2f}")
    for (name, curve), line_style in zip(curves.items(), ["-", ":", "--", "-."], strict=True):
        axes.plot(STEPS, curve, line_style, label=name)
        print(f"{name}: largest at step {STEPS[curve.argmax()]:.2f}, and {curve[-1]:+.1f} at step {STEPS[-1]}")
    axes.axvspan(0, limit, color="C0", alpha=0.12, linewidth=0, label=f"within the limit KL ≤ {TARGET_KL}")
    axes.axhline(0, color="black", linewidth=0.6)
    axes.set(xlim=(0, STEPS[-1]), xlabel="step in the logit of going right", ylabel="change in the expected return")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


if __name__ == "__main__":
    run_lesson(plot_lesson)
