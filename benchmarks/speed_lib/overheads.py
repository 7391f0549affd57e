"""Start-up time, peak memory, resuming and evaluation, each library in a fresh interpreter with its own defaults."""

import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.mujoco.walker2d_v4 import Walker2dEnv

from speed_lib.cases import PEER_NAMES, SBX_SCRIPTS, TOTAL_TIMESTEPS, BenchmarkCase, make_equal_settings

ENV_ID = "Walker2d-v4"
TIMED_ENV_ID = "TimedWalker2d-v4"
TRAINING_STEPS = 2048
EVALUATION_STEPS = 1500

type Operations = tuple[Callable[[], Any], Callable[[], Any]]  # evaluate one episode; resume training


class FirstStepReached(Exception):
    pass


class TimedWalker2d(Walker2dEnv):
    """Records the time of each step. This is a subclass because a wrapper would change how the scripts use threads."""

    step_times: list[float] = []
    raises_on_step = False

    def step(self, action: Any) -> Any:
        self.step_times.append(time.time())
        if self.raises_on_step:
            raise FirstStepReached
        return super().step(action)


def get_peak_megabytes() -> int:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10))


def train_script(name: str, directory: Path) -> Operations:
    script = importlib.import_module(name)
    steps = TRAINING_STEPS + getattr(script.Args, "learning_starts", 0)
    args = script.Args(env_id=TIMED_ENV_ID, total_timesteps=steps, eval_episodes=0, run_dir=str(directory / "first"))
    agent = script.train(args)
    env = script.make_env(args)

    def evaluate_episode() -> None:
        observation, _ = env.reset()
        terminated = truncated = False
        while not (terminated or truncated):
            observation, _, terminated, truncated, _ = env.step(agent.act(observation))

    resume_args = replace(args, resume=args.run_dir, run_dir=str(directory / "second"), total_timesteps=TOTAL_TIMESTEPS)
    return evaluate_episode, lambda: script.train(resume_args)


def train_peer(library: str, name: str, directory: Path) -> Operations:
    from stable_baselines3.common.evaluation import evaluate_policy

    peer = BenchmarkCase(library, name, TIMED_ENV_ID).make_peer().learn(200 if name == "ddpg" else TRAINING_STEPS)
    peer.save(directory / "peer")

    def resume_training() -> None:
        loaded = type(peer).load(directory / "peer", gym.make(TIMED_ENV_ID), device="cpu")
        loaded.learn(TOTAL_TIMESTEPS, reset_num_timesteps=False)

    return lambda: evaluate_policy(peer, peer.get_env(), 1, deterministic=name == "ddpg"), resume_training


def measure_in_process(library: str, name: str, launch_time: float, directory: Path) -> dict[str, float]:
    """Set up, train, save; then evaluate, and resume. Start-up and resuming end with the first environment step."""
    if library == "sb3, our settings":  # each environment has its own simulator, so their number counts
        BenchmarkCase("sb3", name, ENV_ID, make_equal_settings(name, None)).make_peer().learn(TRAINING_STEPS)
        return {"megabytes": get_peak_megabytes()}

    gym.register(TIMED_ENV_ID, TimedWalker2d, max_episode_steps=gym.spec(ENV_ID).max_episode_steps)
    step_times = TimedWalker2d.step_times
    operations = train_script(name, directory) if library == "ours" else train_peer(library, name, directory)
    evaluate_episode, resume_training = operations
    measured = {"start_seconds": round(step_times[0] - launch_time, 1), "megabytes": get_peak_megabytes()}

    evaluate_episode()  # JAX compiles here
    step_times.clear()
    while len(step_times) < EVALUATION_STEPS:
        evaluate_episode()
    measured["evaluation_steps_per_second"] = round(len(step_times) / (step_times[-1] - step_times[0]))

    step_times.clear()
    TimedWalker2d.raises_on_step = True
    start_time = time.time()
    with suppress(FirstStepReached):
        resume_training()
    return measured | {"resume_seconds": round(step_times[0] - start_time, 2)}


def measure_library(library: str, script: str) -> dict[str, float]:
    command = [sys.executable, "-P", __file__, library, script, str(time.time())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    if process.returncode:
        raise RuntimeError(f"Measuring the overheads of {script} in {library} failed:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def measure_overheads(script: str) -> dict[str, Any]:
    libraries = ["ours"] + ["sb3", "sb3, our settings"] * (script in PEER_NAMES) + ["sbx"] * (script in SBX_SCRIPTS)
    return {"libraries": {library: measure_library(library, script) for library in libraries}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(json.dumps(measure_in_process(sys.argv[1], sys.argv[2], float(sys.argv[3]), Path(temporary_directory))))
