"""Evaluate a saved agent from any script, then play one episode in a window or into a GIF.

    python examples/watch.py runs/FOLDER
    MUJOCO_GL=egl python examples/watch.py runs/FOLDER --greedy --gif walker.gif

To use an agent in a program of your own, copy `load` and the loop in `play`.
"""

import importlib
import json
import math
import os
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import glfw
import gymnasium as gym
import imageio.v3 as imageio
import mujoco
import numpy as np
import torch
import tyro


def load(run_dir: Path, **env_kwargs: Any) -> tuple[Any, gym.Env]:
    """The agent of a run, on the CPU, and a new environment like the one it was trained on."""
    saved = torch.load(run_dir / "checkpoint.pt", map_location="cpu", weights_only=True)
    script = importlib.import_module(saved["script"])
    args = script.Args(**saved["args"])
    args.device, args.env_kwargs = "cpu", json.dumps(json.loads(args.env_kwargs) | env_kwargs)
    env = script.make_env(args)
    agent = script.Agent(env, args)
    agent.load_state_dict(saved["agent"])
    return agent, env


def play(agent: Any, env: gym.Env, seed: int, greedy: bool) -> Iterator[float]:
    """Play one episode, and yield the reward of each step."""
    observation, _ = env.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
        action = agent.act(observation, greedy)  # a raw observation in, a legal action out
        observation, reward, terminated, truncated, _ = env.step(action)
        yield float(reward)


def follow_robot(env: gym.Env) -> None:
    """Use a MuJoCo model's tracking camera. Gymnasium's default stands still, and a walker runs out of the picture."""
    renderer = getattr(env.unwrapped, "mujoco_renderer", None)
    if renderer and (camera := mujoco.mj_name2id(renderer.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")) >= 0:
        renderer.camera_id = camera  # for pictures
        renderer.default_cam_config = {"type": mujoco.mjtCamera.mjCAMERA_FIXED, "fixedcamid": camera}  # for a window


def main(
    run_dir: Path,
    /,
    episodes: int = 10,
    greedy: bool = False,
    gif: Path | None = None,
    show: bool = True,
    seed: int = 0,
) -> None:
    """Evaluate a saved agent and watch it.

    Args:
        run_dir: the folder that a script printed when it finished
        episodes: length of the evaluation
        greedy: take the likeliest action instead of sampling
        gif: save up to 30 seconds of the episode here instead of opening a window
        show: open the window; turn it off to evaluate only
        seed: of the episodes and the sampled actions
    """
    torch.manual_seed(seed)
    agent, env = load(run_dir)
    with env:
        if returns := [sum(play(agent, env, seed + episode, greedy)) for episode in range(episodes)]:
            print(f"Evaluation: {np.mean(returns):.1f} +- {np.std(returns):.1f} over {episodes} episodes")
    if not (gif or show):
        return
    agent, env = load(run_dir, render_mode="rgb_array" if gif else "human")
    needs_display = hasattr(env.unwrapped, "mujoco_renderer") and not (gif and "MUJOCO_GL" in os.environ)
    if needs_display and not glfw.init():  # or the process would abort in C
        sys.exit("There is no display. Set MUJOCO_GL=egl and pass --gif FILE, or pass --no-show to evaluate only.")
    follow_robot(env)
    with env:
        steps = play(agent, env, seed, greedy)
        if gif:
            fps = env.metadata.get("render_fps", 30)
            stride = math.ceil(fps / 25)  # viewers slow down GIFs with higher frame rates
            frames = [np.array(env.render()) for _ in islice(steps, 0, int(30 * fps), stride)]
            imageio.imwrite(gif, frames, extension=".gif", duration=1000 * stride / fps, loop=0)
            print(f"Saved {gif}")
        else:
            print(f"Return: {sum(steps):.1f}")


if __name__ == "__main__":
    sys.path.append(".")  # the script that made the run, or your environment's module, may be in the current folder
    tyro.cli(main)
