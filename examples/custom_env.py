"""Your own environment: define it, register it, train on it.

    python examples/custom_env.py

Importing this file registers the environment, so from this directory any script can also use it as it is:

    python ../trpo.py --env-id custom_env:Parking-v0 --env-kwargs '{"friction": 0.2}' --total-timesteps 100000
"""

from typing import Any

import gymnasium as gym
import numpy as np

import ppo


class Parking(gym.Env):
    """Push a cart along a line until it rests at the origin."""

    # Use natural units: the agent normalizes observations and rewards, and scales its actions to the bounds.
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)  # position in m, speed in m/s
    action_space = gym.spaces.Box(-5.0, 5.0, (1,))  # acceleration in m/s^2

    def __init__(self, friction: float = 0.1) -> None:
        self.friction = friction

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)  # seeds self.np_random
        self.position, self.speed = self.np_random.uniform(-5, 5), 0.0
        return np.array([self.position, self.speed]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.speed += 0.1 * (float(action[0]) - self.friction * self.speed)
        self.position += 0.1 * self.speed
        parked = abs(self.position) < 0.2 and abs(self.speed) < 0.2
        # `terminated` means that the task is over. Running out of time is not that: leave it to max_episode_steps.
        return np.array([self.position, self.speed]), -abs(self.position), parked, False, {}


if "Parking-v0" not in gym.registry:  # run as a program, this file is also imported by gym.make
    gym.register("Parking-v0", entry_point=f"{__name__}:Parking", max_episode_steps=100)

if __name__ == "__main__":
    # With the module's name in the id, the run can be resumed or loaded from other programs too.
    ppo.train(ppo.parse_args(ppo.Args(env_id="custom_env:Parking-v0", total_timesteps=50_000)))
