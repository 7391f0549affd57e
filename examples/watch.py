"""Evaluate a saved agent from any script, then play one episode in a window or into a GIF.

    python examples/watch.py runs/RUN
    python examples/watch.py runs/RUN --script path/to/edited/ppo.py
    MUJOCO_GL=egl python examples/watch.py runs/RUN --greedy --gif walker.gif

In a program of your own, call the script's `load_agent`, and copy the loop in `play`.
"""

import importlib.util
import json
import math
import os
import re
import sys
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from types import ModuleType
from typing import Any

import glfw
import gymnasium as gym
import imageio.v3 as imageio
import mujoco
import numpy as np
import torch
import tyro

# gym.make adds these, depending on its version and arguments. They change neither observations nor actions.
NEUTRAL_WRAPPERS = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "HumanRendering", "RenderCollection"}


def refuse_module_in_run(name: str, run_dir: Path) -> None:
    """A checkpoint names modules, and must not be able to run the files that came with it."""
    package, *submodules = name.split(".")
    if spec := importlib.util.find_spec(package):
        for location in spec.submodule_search_locations or [spec.origin or os.devnull]:
            if Path(location, *submodules).resolve().is_relative_to(run_dir.resolve()):
                sys.exit(f"module {name} is inside {run_dir}: if you trust it, pass --script with the script's file")


def import_file(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # for the modules that it imports
    spec: Any = importlib.util.spec_from_file_location(f"watched_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def list_wrappers(description: str) -> list[str]:
    return [name for name in re.findall(r"<(\w+)", description) if name not in NEUTRAL_WRAPPERS]


def load(run_dir: Path, script: Path | None = None, **env_kwargs: Any) -> tuple[Any, gym.Env]:
    """Return the agent of a run, on the CPU, and a new environment like the one it was trained on."""
    path = run_dir if run_dir.is_file() else run_dir / "checkpoint.pt"
    saved = torch.load(path, map_location="cpu", weights_only=True)
    advice = f"{run_dir} is a run of other code: pass --script with the file that defines its Agent class"
    if not script:
        for name in [saved["script"], *saved["args"]["env_id"].split(":")[:-1]]:
            refuse_module_in_run(name, path.parent)
        if not importlib.util.find_spec(saved["script"].partition(".")[0]):
            sys.exit(f"{advice}. There is no module {saved['script']}.")
    module = import_file(script) if script else importlib.import_module(saved["script"])
    base_class = next(cls for cls in module.Agent.__mro__ if torch.nn.Module in cls.__bases__)
    names = vars(sys.modules[base_class.__module__]) | vars(module)  # a subclass's file need not import these
    if unknown_flags := saved["args"].keys() - vars(names["Args"]()).keys():
        sys.exit(f"{advice}. {module.__file__} lacks the flags {sorted(unknown_flags)}.")
    env_kwargs = json.loads(saved["args"]["env_kwargs"]) | env_kwargs
    args = names["Args"](**saved["args"] | {"device": "cpu", "env_kwargs": json.dumps(env_kwargs)})
    env = names["make_env"](args)
    if not script and list_wrappers(saved.get("env", str(env))) != list_wrappers(str(env)):
        sys.exit(f"{advice}. It was trained on {saved['env']}, and {module.__file__} makes {env}.")
    agent = module.Agent(env, args)
    try:
        agent.load_state_dict(saved["agent"])
    except RuntimeError as error:
        sys.exit(f"{advice}. {error}")
    if "fingerprint" in saved and not np.allclose(agent.compute_fingerprint(), saved["fingerprint"], 0.01, 0.01, True):
        sys.exit(f"{advice}. The Agent of {module.__file__} would act differently with these weights.")
    return agent, env


def play(agent: Any, env: gym.Env, seed: int, greedy: bool) -> Iterator[float]:
    """Play one episode, and yield the reward of each step."""
    observation, _ = env.reset(seed=seed)
    for length in count(1):
        action = agent.act(observation, greedy)  # a raw observation in, an element of the action space out
        observation, reward, terminated, truncated, _ = env.step(action)
        yield float(reward)
        if terminated or truncated:
            return
        if length >= 100_000 and not (env.spec and env.spec.max_episode_steps):
            sys.exit(f"an episode has not ended after {length} steps: pass --max-episode-steps")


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
    script: Path | None = None,
    max_episode_steps: int | None = None,
) -> None:
    """Evaluate a saved agent and watch it.

    Args:
        run_dir: the run directory that a script printed, or its checkpoint file
        episodes: number of episodes in the evaluation
        greedy: take the most probable action instead of sampling
        gif: save up to 30 seconds of the episode here instead of opening a window
        show: open the window; turn it off to evaluate only
        seed: seed of the episodes and the sampled actions
        script: the file that defines the run's Agent class, if it is an edited copy or a subclass; it is executed
        max_episode_steps: a time limit that replaces the run's own
    """
    torch.manual_seed(seed)
    env_kwargs: dict[str, Any] = {"max_episode_steps": max_episode_steps} if max_episode_steps else {}
    agent, env = load(run_dir, script, **env_kwargs)
    with env:
        if returns := [sum(play(agent, env, seed + episode, greedy)) for episode in range(episodes)]:
            print(f"Evaluation: {np.mean(returns):.1f} +- {np.std(returns):.1f} over {episodes} episodes")
    if not (gif or show):
        return
    agent, env = load(run_dir, script, render_mode="rgb_array" if gif else "human", **env_kwargs)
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
    sys.path.append(".")  # the script that made the run, or your environment's module, may be in the working directory
    tyro.cli(main)
