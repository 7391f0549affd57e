"""A policy with one parameter per state, in the form that the functions of npg.py take."""

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import npg


class LogitTable(nn.Module):
    """Maps state indices to the logits (0, theta_s), so that pi(1|s) = sigmoid(theta_s)."""

    def __init__(self, theta: np.ndarray) -> None:
        super().__init__()
        self.theta = nn.Parameter(torch.tensor(theta, dtype=torch.float64))

    def forward(self, states: Tensor) -> Tensor:
        return nn.functional.pad(self.theta[states, None], (1, 0))


def make_actor(theta: np.ndarray) -> npg.Actor:
    return npg.Actor(LogitTable(theta), gym.spaces.Discrete(2), npg.Args())
