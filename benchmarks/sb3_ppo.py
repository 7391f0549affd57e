"""Stable-Baselines3's PPO at its defaults, with normalisation on, as a script that sweep.py can run beside ours."""

import json
from pathlib import Path

import torch
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.utils.tensorboard import SummaryWriter


def train(env_id: str, run_dir: Path, seed: int = 1, total_timesteps: int = 1_000_000, torch_threads: int = 1) -> None:
    """Train, and log each episode's raw return under the tag that our scripts use."""
    torch.set_num_threads(torch_threads)
    model = PPO("MlpPolicy", VecNormalize(make_vec_env(env_id)), seed=seed, device="cpu")
    with SummaryWriter(run_dir) as writer:
        (run_dir / "settings.json").write_text(json.dumps({"total_timesteps": total_timesteps}))

        def log(variables: dict, _: dict) -> bool:
            if episode := variables["infos"][0].get("episode"):  # from the Monitor, inside the normalisation
                writer.add_scalar("charts/episodic_return", episode["r"], model.num_timesteps)
            return True

        model.learn(total_timesteps, log)


if __name__ == "__main__":
    tyro.cli(train)
