"""The programs that speed.py times: our scripts, their peers set up to do the same work, and the bare simulator.

Each trains through its public entry point, and calls `on_update` with its step count after every round of updates.
"""

import importlib
import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import gymnasium as gym
import mujoco
import torch

type UpdateCallback = Callable[[int], None]
TOTAL_TIMESTEPS = 10**7  # never reached: the callback stops a case by raising an exception
SIMULATOR_BATCH_SIZE = 500
PEER_NAMES = {"actor_critic": "A2C", "trpo": "TRPO", "ppo": "PPO", "ddpg": "DDPG"}
SBX_SCRIPTS = ("ppo", "ddpg")

# What a peer cannot do is off, or reduced to what it can: A2C gives its critic one step for each batch.
EQUAL_SETTINGS: dict[str, dict[str, Any]] = {
    "ppo": {"layer_norm_critic": False, "recompute_advantages": False},
    "trpo": {"layer_norm_critic": False},
    "actor_critic": {"update_epochs": 1, "num_minibatches": 1},
    "ddpg": {"learning_starts": 1024},
}


def make_equal_settings(script: str, num_envs: int | None) -> dict[str, Any]:
    """Our defaults, with the same batch spread over another number of environments."""
    defaults = importlib.import_module(script).Args()
    settings = EQUAL_SETTINGS.get(script, {}) | {"num_envs": num_envs or defaults.num_envs}
    if hasattr(defaults, "num_steps"):
        settings["num_steps"] = defaults.num_envs * defaults.num_steps // settings["num_envs"]
    return settings


@dataclass(frozen=True)
class BenchmarkCase:
    library: str  # ours, sb3, sbx or simulator
    script: str
    env_id: str
    settings: dict[str, Any] = field(default_factory=dict)  # in our flags; for a peer, none means its own defaults
    torch_threads: int = 1
    use_subprocesses: bool = False  # SubprocVecEnv, in a peer

    def train(self, on_update: UpdateCallback) -> None:
        warnings.simplefilter("ignore")
        mujoco.set_mju_user_warning(warnings.warn)
        {"ours": self.train_script, "simulator": self.step_simulator}.get(self.library, self.train_peer)(on_update)

    def make_args(self, **overrides: Any) -> Any:
        return importlib.import_module(self.script).Args(env_id=self.env_id, **self.settings | overrides)

    def train_script(self, on_update: UpdateCallback) -> None:
        with tempfile.TemporaryDirectory() as run_dir:
            args = self.make_args(total_timesteps=TOTAL_TIMESTEPS, run_dir=run_dir, torch_threads=self.torch_threads)
            importlib.import_module(self.script).train(args, callback=lambda _, global_step: on_update(global_step))

    def step_simulator(self, on_update: UpdateCallback) -> None:
        env = gym.make(self.env_id)
        actions = [env.action_space.sample() for _ in range(SIMULATOR_BATCH_SIZE)]
        env.reset(seed=os.getpid())
        for global_step in count(SIMULATOR_BATCH_SIZE, SIMULATOR_BATCH_SIZE):
            for action in actions:
                if any(env.step(action)[2:4]):
                    env.reset()
            on_update(global_step)

    def train_peer(self, on_update: UpdateCallback) -> None:
        from stable_baselines3.common.callbacks import BaseCallback

        class RolloutCallback(BaseCallback):
            def _on_step(self) -> bool:
                return True

            def _on_rollout_start(self) -> None:
                if self.num_timesteps:
                    on_update(self.num_timesteps)

        self.make_peer().learn(TOTAL_TIMESTEPS, RolloutCallback())

    def get_peer_class(self) -> Any:
        package = "sbx" if self.library == "sbx" else "sb3_contrib" if self.script == "trpo" else "stable_baselines3"
        return getattr(importlib.import_module(package), PEER_NAMES[self.script])

    def make_peer(self) -> Any:
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import SubprocVecEnv

        torch.set_num_threads(self.torch_threads)
        if not self.settings:
            return self.get_peer_class()("MlpPolicy", make_vec_env(self.env_id), device="cpu")
        args = self.make_args()
        subprocesses: dict[str, Any] = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
        env = make_vec_env(self.env_id, args.num_envs, **subprocesses if self.use_subprocesses else {})
        peer = self.get_peer_class()("MlpPolicy", env, device="cpu", **self.make_peer_settings(args))
        if self.script == "ddpg":
            peer.policy_delay = args.policy_frequency
        return peer

    def make_peer_settings(self, args: Any) -> dict[str, Any]:
        """The same networks, batch sizes and number of updates, in the peer's terms."""
        settings: dict[str, Any] = {"policy_kwargs": {"net_arch": [args.hidden_size] * 2}}
        if self.script == "ddpg":
            train_freq = max(1, args.update_every // args.num_envs)
            settings |= {"train_freq": train_freq, "gradient_steps": train_freq * args.num_envs // args.update_every}
            settings |= {"batch_size": args.batch_size, "learning_starts": args.learning_starts}
            return settings | {"n_steps": args.n_step}
        settings["n_steps"] = args.num_steps
        if self.script != "actor_critic":
            settings["batch_size"] = args.num_envs * args.num_steps // args.num_minibatches
        if self.script == "ppo":
            settings["n_epochs"] = args.update_epochs
        if self.script == "trpo":
            settings |= {"n_critic_updates": args.update_epochs, "target_kl": args.target_kl}
            settings |= {"cg_max_steps": args.cg_steps, "cg_damping": args.damping}
            settings["sub_sampling_factor"] = round(1 / args.fisher_fraction)
        return settings
