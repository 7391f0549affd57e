"""Small environments for the recipes. From the repository root: --env-id examples.recipes.recipe_envs:Id"""

import time
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete


class MatchEnv(gym.Env):
    """Observe a random element of the action space. The reward is the fraction of it that the action repeats."""

    def __init__(self, space: gym.Space) -> None:
        self.observation_space = deepcopy(space)  # each instance needs its own random number generator
        self.action_space = space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**32)))
        self.target = self.observation_space.sample()
        return self.target, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        if action not in self.action_space:
            raise ValueError(f"action must be in {self.action_space}, got {action!r}")
        reward = float(np.mean(action == self.target))
        self.target = self.observation_space.sample()
        return self.target, reward, False, False, {}


class CombinationLockEnv(gym.Env):
    """The only reward is 1 for a fixed sequence of length actions. A wrong action returns to the first state."""

    def __init__(self, length: int = 20) -> None:
        self.observation_space = Discrete(length + 1)
        self.action_space = Discrete(4)
        self.combination = np.random.default_rng(0).integers(4, size=length).tolist()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.index = 0
        return self.index, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        self.index = self.index + 1 if action == self.combination[self.index] else 0
        is_open = self.index == len(self.combination)
        return self.index, float(is_open), is_open, False, {}


class SlowCartPoleEnv(CartPoleEnv):
    """A stand-in for a slow simulator: each step sleeps for delay seconds, or with compute=True uses that CPU time."""

    def __init__(self, delay: float = 0.005, compute: bool = False, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        self.delay = delay
        self.compute = compute

    def step(self, action: Any) -> Any:
        if self.compute:
            deadline = time.thread_time() + self.delay
            while time.thread_time() < deadline:
                pass
        else:
            time.sleep(self.delay)
        return super().step(action)


def make_position_cartpole(**kwargs: Any) -> gym.Env:
    """Return CartPole with the cart's position and the pole's angle as the observation, without their velocities."""
    env: Any = CartPoleEnv(**kwargs)
    space = Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], space)


gym.register("MatchMultiDiscrete-v0", partial(MatchEnv, MultiDiscrete([2, 3, 5])), max_episode_steps=10)
gym.register("MatchMultiBinary-v0", partial(MatchEnv, MultiBinary(4)), max_episode_steps=10)
gym.register("CombinationLock-v0", f"{__name__}:CombinationLockEnv", max_episode_steps=50)
gym.register("PositionCartPole-v0", make_position_cartpole, max_episode_steps=500)
gym.register("SlowCartPole-v0", f"{__name__}:SlowCartPoleEnv", max_episode_steps=500)
