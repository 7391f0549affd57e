"""examples/atari.py: preprocessing, ALE ids, logged scores, and checkpoints of the first release."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from torch.nn.functional import conv2d, linear

import ppo
from examples import watch
from helpers import ROOT, read_scalars

pytest.importorskip("ale_py")

from examples import atari  # noqa: E402

RELEASED_RUN = ROOT / "tests/released/format_1/atari__Atari-v0"


@pytest.fixture(autouse=True)
def make_example_importable(monkeypatch):
    monkeypatch.setitem(sys.modules, "atari", atari)  # watch.py imports the module that a checkpoint names
    monkeypatch.syspath_prepend(ROOT / "examples")


def make_test_args(**settings):
    defaults = dict(num_envs=1, num_steps=16, total_timesteps=32, hidden_size=8, eval_episodes=0, run_dir="run")
    return replace(atari.DEFAULTS, **defaults | settings)


def record_observations(env):
    """Return 200 observations of random play, which cover several lives."""
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(env.action_space.n, size=200)
    return np.array([env.step(action)[0] for action in actions])


@pytest.fixture(scope="module")
def env():
    with atari.make_env(make_test_args()) as env:
        yield env


@pytest.fixture(scope="module")
def pixels(env):
    return torch.as_tensor(record_observations(env)).flatten(1)


def test_observations_equal_standard_preprocessing_with_sticky_actions(pixels):
    with gym.make("ALE/Breakout-v5", frameskip=1, repeat_action_probability=0.25) as env:
        expected = record_observations(gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4))
    np.testing.assert_array_equal(pixels, expected.reshape(200, -1))


@pytest.mark.parametrize("clip_obs", [False, True])
def test_unnormalized_pixels_are_scaled_before_clipping(env, pixels, clip_obs):
    agent = atari.Agent(env, make_test_args(norm_obs=False, clip_obs=clip_obs))
    assert pixels.max() > 100
    torch.testing.assert_close(agent.observe(pixels.numpy()), pixels / 255)


@pytest.mark.parametrize("clip_obs", [False, True])
def test_normalization_equals_that_of_ppo(env, pixels, clip_obs):
    agent = atari.Agent(env, make_test_args(clip_obs=clip_obs))
    torch.testing.assert_close(agent.observe(pixels), pixels / 255)  # no statistics before the first update
    agent.obs_stats.update(torch.cat([pixels, pixels[:1].expand(400, -1)]))  # rare values exceed 10 deviations
    obs = agent.observe(pixels)
    torch.testing.assert_close(obs, ppo.Agent.observe(agent, pixels), atol=1e-3, rtol=1e-4)
    assert (obs.max() == 10) if clip_obs else (obs.max() > 10)


def test_default_features_depend_on_the_game_state_more_than_on_the_background(env, pixels):
    agent = atari.Agent(env, make_test_args(hidden_size=32))
    if agent.args.norm_obs:
        agent.obs_stats.update(pixels)
    features = agent.trunk(agent.observe(pixels))
    assert features.var(0).sum() > 0.3 * features.square().mean(0).sum()


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "ale_py:ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_an_ale_id_is_preprocessed_and_keeps_env_kwargs(env_id):
    args = atari.redirect_ale_id(make_test_args(env_id=env_id, env_kwargs='{"max_episode_steps": 7}'))
    with atari.make_env(args) as env:
        assert env.unwrapped.ale.getString("rom_file").endswith("pong.bin")
        assert env.observation_space.shape == (4, 84, 84) and env.action_space.n == 6
        assert env.spec.max_episode_steps == 7


def test_other_observation_shapes_are_rejected():
    with pytest.raises(SystemExit, match=r"shape \(4, 84, 84\), but CartPole-v1 has \(4,\)"):
        ppo.train(atari.redirect_ale_id(make_test_args(env_id="CartPole-v1")), atari.Agent)


def test_the_logged_return_is_the_raw_score_of_a_whole_game(monkeypatch):
    steps = []
    step = ppo.CheckedEnv.step

    def record_step(self, action):
        obs, reward, terminated, truncated, info = step(self, action)
        steps.append((reward, info["lives"]))
        return obs, reward, terminated, truncated, info

    monkeypatch.setattr(ppo.CheckedEnv, "step", record_step)
    args = make_test_args(env_kwargs='{"game": "Asterix"}', total_timesteps=600, num_steps=600, update_epochs=1)
    ppo.train(args, atari.Agent)
    rewards, lives = np.array(steps).T
    length = np.flatnonzero(lives == 0)[0] + 1
    assert lives[0] > 1 and rewards[:length].max() > 10
    np.testing.assert_array_equal(read_scalars("run")["charts/episodic_return"][:, 0], [length, rewards[:length].sum()])


def test_the_command_line_trains_resumes_and_records_an_ale_id():
    flags = ["--env-id=ALE/Pong-v5", '--env-kwargs={"max_episode_steps": 10}', "--clip-obs", "--eval-episodes=1"]
    flags += ["--num-envs=1", "--num-steps=16", "--hidden-size=8", "--total-timesteps=32", "--run-dir=first"]
    command = [sys.executable, ROOT / "examples/atari.py", *flags]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    ppo.train(ppo.Args(resume="first", total_timesteps=64, run_dir="second"), atari.Agent)
    first, second = ppo.load_checkpoint("first"), ppo.load_checkpoint("second")
    assert json.loads(second["args"]["env_kwargs"]) == {"game": "ALE/Pong-v5", "max_episode_steps": 10}
    for name in ("trunk.1.weight", "policy_head.weight", "critic.0.weight", "obs_stats.mean"):
        assert not first["agent"][name].equal(second["agent"][name])
    watch.main(Path("second"), episodes=1, gif=Path("game.gif"))
    assert imageio.imread("game.gif").shape[1:] == (210, 160, 3)


def test_a_released_checkpoint_acts_as_it_did_and_resumes(pixels):
    weights = ppo.load_checkpoint(RELEASED_RUN)["agent"]
    features = pixels.view(-1, 4, 84, 84) / 255
    features = conv2d(features, weights["trunk.1.weight"], weights["trunk.1.bias"], stride=4).relu()
    features = conv2d(features, weights["trunk.3.weight"], weights["trunk.3.bias"], stride=2).relu()
    features = linear(features.flatten(1), weights["trunk.6.weight"], weights["trunk.6.bias"]).relu()
    expected_logits = linear(features, weights["policy_head.weight"], weights["policy_head.bias"])
    assert expected_logits.std(0).min() > 0
    agent, env = watch.load(RELEASED_RUN)
    env.close()
    torch.testing.assert_close(agent.actor.net(agent.observe(pixels)), expected_logits)

    resumed = ppo.train(ppo.Args(resume=str(RELEASED_RUN), total_timesteps=96, run_dir="run"), atari.Agent)
    assert not resumed.args.norm_obs
    assert 0 < (resumed.policy_head.weight - weights["policy_head.weight"]).abs().max() < 0.1
