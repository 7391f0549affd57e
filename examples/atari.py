"""Atari from pixels: ppo.py with another environment and another network. Needs `pip install -e ".[atari]"`.

    python examples/atari.py  # Breakout
    python examples/atari.py --env-id ALE/Pong-v5  # the same as --env-kwargs '{"game": "Pong"}'

An episode is a whole game, with sticky actions. Every flag of ppo.py works, and so does watch.py.
"""

import json
import sys
from dataclasses import replace
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import flatdim
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

import ppo
from ppo import Args, make_env  # noqa: F401  (watch.py looks for make_env here)


def make_atari(game: str = "Breakout", **kwargs: Any) -> gym.Env:
    """Each step repeats the action for 4 frames, and returns the last 4 observations as 84 x 84 grayscale images."""
    kwargs.setdefault("obs_type", "grayscale")  # faster than RGB frames, which AtariPreprocessing would discard
    env = gym.make(game if game in gym.registry else f"ALE/{game}-v5", frameskip=1, **kwargs)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no banner for each environment
gym.register("Atari-v0", entry_point=make_atari, max_episode_steps=27_000)  # half an hour of play


def redirect_ale_id(args: Args) -> Args:
    """Pass an ALE env_id to Atari-v0 as its game, because ALE's own environments have no preprocessing."""
    spec = gym.registry.get(args.env_id.removeprefix("ale_py:"))
    if not spec or not str(spec.entry_point).startswith("ale_py"):
        return args
    return replace(args, env_id="Atari-v0", env_kwargs=json.dumps(json.loads(args.env_kwargs) | {"game": spec.id}))


class Agent(ppo.Agent):
    """A policy head and a value head on one convolutional trunk, which learns at the actor's rate."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        if env.observation_space.shape != (4, 84, 84):
            sys.exit(f"observations must have shape (4, 84, 84), but {args.env_id} has {env.observation_space.shape}")
        super().__init__(env, args)
        self.trunk = nn.Sequential(
            nn.Unflatten(1, (4, 84, 84)),  # ppo.py keeps observations flat
            nn.Conv2d(4, 16, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, 32, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 9 * 9, args.hidden_size),
            nn.ReLU(),
        )
        self.policy_head = nn.Linear(args.hidden_size, flatdim(env.action_space))
        self.actor = ppo.Actor(nn.Sequential(self.trunk, self.policy_head), env.action_space, args)
        self.critic = nn.Sequential(nn.Linear(args.hidden_size, 1))
        for layer in self.modules():
            if args.ortho_init and isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, gain=0.01 if layer is self.policy_head else 2**0.5)

    def observe(self, flat_obs: np.ndarray | Tensor) -> Tensor:
        """Normalize each pixel, in float32 and in place: ppo.py's float64 version is too slow for images."""
        pixels = torch.as_tensor(flat_obs, device=self.args.device)
        if not self.args.norm_obs:
            return pixels / 255  # in [0, 1], so clip_obs has no effect
        std = self.obs_stats.std.float()
        obs = (pixels - self.obs_stats.mean.float()).div_(std.where(std > 0, 255))
        return obs.clamp_(-10, 10) if self.args.clip_obs else obs

    def value(self, obs: Tensor) -> Tensor:
        return super().value(self.trunk(obs))

    def forward(self, obs: Tensor) -> tuple[Distribution, Tensor]:
        features = self.trunk(obs)  # once, for both heads
        return Categorical(logits=self.policy_head(features), validate_args=False), super().value(features)


DEFAULTS = Args(
    env_id="Atari-v0",
    total_timesteps=1_000_000,
    hidden_size=256,
    num_envs=8,
    num_steps=64,
    gamma=0.99,
    gae_lambda=0.9,
    learning_rate=4e-4,
    critic_learning_rate=4e-4,
    update_epochs=3,
    num_minibatches=4,
    clip_coef=0.2,
    ent_coef=0.01,
    norm_obs=True,  # subtracts the static background and amplifies small moving objects, such as the ball
    clip_reward=True,  # the first rewards of a sparse game are large after scaling
    recompute_advantages=False,  # too costly with a convolutional critic
)

if __name__ == "__main__":
    ppo.train(redirect_ale_id(ppo.parse_args(DEFAULTS)), Agent)
