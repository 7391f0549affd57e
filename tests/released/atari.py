"""Atari from pixels: ppo.py with another environment and another network. Needs `pip install -e ".[atari]"`.

    python examples/atari.py --env-kwargs '{"game": "Breakout"}'

Every flag of ppo.py works, and so does watch.py.
"""

from typing import Any

import ale_py
import gymnasium as gym
from gymnasium.spaces import flatdim
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

import ppo
from ppo import Args, make_env  # noqa: F401  (watch.py looks for make_env here)


def make_atari(game: str = "Breakout", **kwargs: Any) -> gym.Env:
    """Each step repeats the action for 4 frames, and shows the last 4 steps as 84 x 84 grey pictures."""
    env = gym.make(f"ALE/{game}-v5", frameskip=1, **kwargs)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no banner for each environment
gym.register("Atari-v0", entry_point=make_atari, max_episode_steps=27_000)  # half an hour of play


class Agent(ppo.Agent):
    """A policy head and a value head on one convolutional trunk, which learns at the actor's rate."""

    def __init__(self, env: gym.Env, args: Args) -> None:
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

    def observe(self, rows: Any) -> Tensor:
        return super().observe(rows) if self.args.norm_obs else super().observe(rows) / 255

    def value(self, obs: Tensor) -> Tensor:
        return super().value(self.trunk(obs))

    def forward(self, obs: Tensor) -> tuple[Distribution, Tensor]:
        features = self.trunk(obs)  # once, for both heads
        return Categorical(logits=self.policy_head(features), validate_args=False), super().value(features)


DEFAULTS = Args(
    env_id="Atari-v0",
    total_timesteps=300_000,
    hidden_size=256,
    num_envs=8,
    num_steps=64,
    gamma=0.99,
    gae_lambda=0.9,
    learning_rate=1e-3,
    critic_learning_rate=1e-3,
    update_epochs=3,
    num_minibatches=4,
    clip_coef=0.2,
    ent_coef=0.01,
    norm_obs=False,  # pixels share one scale already
    clip_obs=False,
    recompute_advantages=False,  # too costly with a convolutional critic
)

if __name__ == "__main__":
    ppo.train(ppo.parse_args(DEFAULTS), Agent)
