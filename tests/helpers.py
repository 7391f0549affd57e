"""The eight scripts, and short ways to run them and to read their output."""

import importlib
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parent.parent
NAMES = ["reinforce", "reinforce_baseline", "actor_critic", "npg", "trpo", "ppo", "ppo_no_tricks", "ddpg"]
ALL = [importlib.import_module(name) for name in NAMES]
reinforce, reinforce_baseline, actor_critic, npg, trpo, ppo, ppo_no_tricks, ddpg = ALL
ON_POLICY = ALL[:-1]
MONTE_CARLO = ALL[:2]
BOOTSTRAPPING = ALL[2:-1]
VECTORIZED = ALL[2:]
NORMALIZING = [script for script in ALL if script is not ppo_no_tricks]

TEST_SETTINGS = dict(
    env_id="Pendulum-v1",
    env_kwargs='{"max_episode_steps": 10}',
    total_timesteps=128,
    num_envs=4,
    num_steps=8,
    min_batch_size=2,
    hidden_size=8,
    update_epochs=2,
    num_minibatches=2,
    learning_starts=32,
    batch_size=16,
    num_threads=1,
    eval_episodes=1,
)


def parametrize_scripts(scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.__name__)


def filter_args(script, settings):
    """Return the settings that this script has. One that no script has is a typo."""
    assert settings.keys() <= {field.name for other in [*ALL, script] for field in fields(other.Args)}
    settings = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: value for name, value in settings.items() if name in script.Args.__dataclass_fields__}


def make_test_args(script, **settings):
    return script.Args(**filter_args(script, TEST_SETTINGS | settings))


def make_test_flags(script, **settings):
    settings = filter_args(script, TEST_SETTINGS | settings)
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def train(script, agent_class=None, callback=None, **settings):
    return script.train(make_test_args(script, **settings), agent_class, callback)


def make_agent(script, args):
    script.seed_generators(args.seed)
    return script.Agent(script.make_env(args), args)


def collect_batches(script, agent):
    """Return an iterator over the collector's output: lists of episodes, rollouts, or DDPG's transitions."""
    args, logger = agent.args, SimpleNamespace(log_step=lambda info: None, global_step=10**9)
    if script in MONTE_CARLO:
        envs = [gym.wrappers.FlattenObservation(script.make_env(args)) for _ in range(args.num_envs)]
        return iter(lambda: script.collect_episodes(agent, envs, logger), None)
    collect = script.collect_transitions if script is ddpg else script.collect_rollouts
    return collect(agent, script.VectorEnv(script.make_env(args), args, ExitStack()), logger, args)


def collect_first_batch(script, args):
    agent = make_agent(script, args)
    return agent, next(collect_batches(script, agent))


def compute_gradients(script, agent, batch):
    """Run update_agent with an optimizer that does not move, so that the last gradients remain in .grad."""
    return script.update_agent(agent, torch.optim.SGD(agent.parameters(), lr=0.0), batch, agent.args)


def run_example(path, *flags):
    """Run a program in a new interpreter, and return the evaluation that it prints."""
    command = [sys.executable, path, *flags]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    return float(re.search(r"Evaluation: (\S+)", result.stdout)[1])


def flatten_parameters(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def have_same_state(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def read_scalars(run_dir):
    """tag -> (steps, values)"""
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    return {tag: np.array([(e.step, e.value) for e in events.Scalars(tag)]).T for tag in events.Tags()["scalars"]}
