"""Learning does not depend on the units of observations, rewards or actions."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from examples.watch import play
from helpers import (
    ALL,
    NORMALIZING,
    actor_critic,
    ddpg,
    filter_args,
    flatten_parameters,
    make_agent,
    make_test_args,
    parametrize_scripts,
    ppo,
    read_scalars,
    reinforce,
    train,
    trpo,
)

NO_SHRINKING = [Phase.explicit, Phase.generate]  # each example trains an agent
TARGETS = np.linspace(-0.9, 0.9, 19)


def compute_greedy_actions(script, agent):
    env = script.make_env(agent.args).unwrapped
    return np.array([agent.act(env.encode_obs(target), greedy=True)[0] for target in TARGETS])


@parametrize_scripts(NORMALIZING)
@settings(max_examples=4, phases=NO_SHRINKING)
@example(obs_exponent=-23, reward_exponent=-27, length=20, reward_period=1)  # about 1e-7 and 1e-8
@given(
    obs_exponent=st.integers(-60, 60),
    reward_exponent=st.integers(-30, 30),
    length=st.integers(1, 30),
    reward_period=st.integers(1, 30),
)
def test_scaling_by_a_power_of_two_leaves_the_policy_unchanged(script, obs_exponent, reward_exponent, **task):
    def train_policy(**units):
        agent = train(script, env_id="toy/Tracking-v0", env_kwargs=task | units, total_timesteps=200, eval_episodes=0)
        return compute_greedy_actions(script, agent)

    expected = train_policy()
    actions = train_policy(obs_scale=2.0**obs_exponent, reward_scale=2.0**reward_exponent)
    assert np.ptp(expected) > 1e-3
    np.testing.assert_allclose(actions, expected, atol=1e-3 * np.ptp(expected))


@parametrize_scripts(NORMALIZING)
@settings(max_examples=2, phases=NO_SHRINKING)
@example(obs_offset=1.7e9, reward_offset=0, length=5, reward_period=1)
@given(
    obs_offset=st.floats(-1e10, 1e10),
    reward_offset=st.sampled_from([-3, 3]),
    length=st.integers(2, 6),
    reward_period=st.integers(1, 3),
)
def test_offsets_and_sparse_rewards_do_not_prevent_learning(script, **task):
    if script is reinforce:  # without a baseline, a reward offset adds variance by definition
        task["reward_offset"] /= 10
    overrides = dict(env_id="toy/Tracking-v0", env_kwargs=task, hidden_size=32, num_envs=16, eval_episodes=0, gamma=0.5)
    overrides |= dict(
        num_steps=8 if script is actor_critic else 24, num_minibatches=2, target_kl=0.02, min_batch_size=16
    )
    overrides |= dict(learning_rate=3e-3, critic_learning_rate=3e-3, learning_starts=256, batch_size=64, n_step=1)
    args = script.Args(**filter_args(script, overrides), total_timesteps=3000 if script is ddpg else 6000)
    actions = compute_greedy_actions(script, script.train(args))
    assert np.mean((actions - TARGETS) ** 2) < 0.1  # the best constant action has 0.3


@parametrize_scripts([trpo, ppo])
@pytest.mark.parametrize(
    ("env_kwargs", "total_timesteps", "expected"), [({}, 60_000, 3), ({"length": 1, "base": 10}, 28_000, 11)]
)
def test_the_defaults_tell_two_large_final_rewards_apart(script, env_kwargs, total_timesteps, expected):
    settings = dict(env_id="toy/FinalReward-v0", env_kwargs=env_kwargs, total_timesteps=total_timesteps)
    agent = script.train(script.Args(**settings, eval_episodes=0))
    assert sum(play(agent, script.make_env(agent.args), seed=0, greedy=True)) == expected
    assert agent.actor(agent.observe(np.ones((1, 1)))).probs[0, 1] > 0.9


@pytest.mark.parametrize("reward_scale", [1000, 0.001])
def test_ddpg_learns_pendulum_with_any_reward_scale(reward_scale):
    settings = dict(env_id="toy/ScaledPendulum-v0", env_kwargs={"reward_scale": reward_scale}, eval_episodes=0)
    agent = ddpg.train(ddpg.Args(**settings, total_timesteps=22_000, run_dir="run"))
    env = ddpg.make_env(agent.args)
    assert np.mean([sum(play(agent, env, seed, True)) for seed in range(10)]) / reward_scale > -250  # random: -1200
    assert -1000 < read_scalars("run")["losses/qf1_values"][1, -1] / reward_scale < -10  # in the reward's units


@parametrize_scripts(ALL)
def test_learning_does_not_depend_on_the_action_bounds(script):
    even, uneven = (train(script, env_id="toy/Aim-v0", env_kwargs={"actions": name}) for name in ("vector", "uneven"))
    torch.testing.assert_close(flatten_parameters(even.actor), flatten_parameters(uneven.actor), atol=5e-3, rtol=0)


@parametrize_scripts(NORMALIZING)
def test_a_large_feature_keeps_its_precision_and_a_constant_one_causes_no_spike(script):
    agent = train(script, env_id="toy/Aim-v0", env_kwargs={"offset": 1e6})
    mean, std = agent.obs_stats.mean.numpy(), agent.obs_stats.std.numpy()
    assert std[1] == pytest.approx(0.8 / 3**0.5, rel=0.2) and mean[2] == 3
    np.testing.assert_allclose(agent.observe(mean + [1e9, 1e-3, 1e9]), [10, 1e-3 / std[1], 10], rtol=1e-5)


@parametrize_scripts(NORMALIZING)
def test_the_first_reward_after_many_batches_without_one_is_no_spike(script):
    env_kwargs = {"length": 8, "reward": 0, "fault": "large reward", "at": 40}
    agent = train(script, env_id="toy/Counter-v0", env_kwargs=env_kwargs, total_timesteps=256, run_dir="run")
    initial = make_agent(script, make_test_args(script, env_id="toy/Counter-v0"))
    assert read_scalars("run")["charts/episodic_return"][1].max() == 1e4
    assert 0 < (flatten_parameters(agent.actor) - flatten_parameters(initial.actor)).abs().max() < 2
