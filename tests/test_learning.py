"""Short runs whose thresholds are far above an untrained policy, let alone one that follows the gradient backwards."""

import json

import gymnasium as gym
import numpy as np
import pytest

from examples.lessons.problems import ShortCorridor
from examples.watch import play
from helpers import (
    ALL,
    ON_POLICY,
    actor_critic,
    ddpg,
    filter_args,
    have_same_state,
    make_agent,
    parametrize_scripts,
    ppo,
    ppo_no_tricks,
    reinforce,
)

SMALL = dict(hidden_size=32, num_envs=16, num_steps=16, num_minibatches=2, num_threads=1, eval_episodes=0)
SMALL |= dict(min_batch_size=16)
SMALL |= dict(target_kl=0.02)  # a small batch supports only a small step
FAST = dict(learning_rate=3e-3, critic_learning_rate=3e-3, learning_starts=256, batch_size=64)


def train_quickly(script, **settings):
    return script.train(script.Args(**filter_args(script, SMALL | FAST | settings)))


def compute_mean_return(script, agent, episodes, greedy=False):
    env = script.make_env(agent.args)
    return np.mean([sum(play(agent, env, seed, greedy)) for seed in range(episodes)])


@parametrize_scripts(ON_POLICY)
def test_learns_cartpole(script):
    overrides = dict(learning_rate=1e-3) if script in (ppo, ppo_no_tricks) else {}  # they take many steps on a batch
    agent = train_quickly(script, env_id="CartPole-v1", total_timesteps=15_000, num_envs=8, num_steps=32, **overrides)
    assert compute_mean_return(script, agent, episodes=5) > 75  # a random policy scores 22


@parametrize_scripts(ALL)
def test_learns_a_continuous_task_in_awkward_units_and_keeps_its_skill_on_resuming(script):
    env_kwargs = json.dumps({"actions": "uneven", "offset": 0 if script is ppo_no_tricks else 1e6})
    task, steps = dict(env_id="toy/Aim-v0", env_kwargs=env_kwargs), 1500 if script is ddpg else 4000
    task |= dict(num_steps=8) if script is actor_critic else {}  # it takes only one step on a batch
    agent = train_quickly(script, total_timesteps=steps, run_dir="first", **task)
    assert compute_mean_return(script, make_agent(script, agent.args), episodes=200, greedy=True) < -0.35
    assert compute_mean_return(script, agent, episodes=200, greedy=True) > -0.1  # ignoring one dimension costs 0.21

    resumed = train_quickly(script, total_timesteps=steps + 600, resume="first", **task)
    assert not have_same_state(agent.actor, resumed.actor)
    assert compute_mean_return(script, resumed, episodes=200, greedy=True) > -0.1


def test_ddpg_learns_pendulum_and_keeps_its_skill_when_a_finished_run_is_extended():
    agent = ddpg.train(ddpg.Args(total_timesteps=22_000, eval_episodes=0, run_dir="first"))
    score = compute_mean_return(ddpg, agent, episodes=10)
    assert score > -250  # a random policy scores -1200
    extended = ddpg.train(ddpg.Args(resume="first", total_timesteps=33_000))
    assert compute_mean_return(ddpg, extended, episodes=10) > score - 30


def test_reinforce_finds_the_best_stochastic_policy_in_the_short_corridor():
    gym.register("toy/ShortCorridor-v0", ShortCorridor)
    settings = dict(gamma=1.0, num_envs=256, total_timesteps=250_000, learning_rate=1e-2, hidden_size=1)
    agent = train_quickly(reinforce, env_id="toy/ShortCorridor-v0", **settings)
    right = agent.actor(agent.observe(np.ones((1, 1)))).probs[0, 1].item()
    assert right == pytest.approx(2 - 2**0.5, abs=0.035)  # 0.586; it starts from 0.5
