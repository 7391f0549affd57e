"""Returns, advantages, targets and statistics against their definitions as plain sums."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_post_hook

from helpers import (
    ALL,
    BOOTSTRAPPING,
    MONTE_CARLO,
    NORMALIZING,
    ON_POLICY,
    actor_critic,
    collect_batches,
    collect_first_batch,
    compute_gradients,
    ddpg,
    flatten_parameters,
    have_same_state,
    make_agent,
    make_test_args,
    npg,
    parametrize_scripts,
    ppo,
    ppo_no_tricks,
    reinforce_baseline,
    train,
    trpo,
)

seeds, fractions = st.integers(0, 2**31), st.sampled_from([0.0, 0.3, 0.9, 1.0])
ONE_STEP = dict(update_epochs=1, num_minibatches=1, vf_coef=1.0, clip_grad=False)


def sample_rollout(seed, steps, envs):
    generator = np.random.default_rng(seed)
    rewards, values, next_values = generator.normal(size=(3, steps, envs))
    terminated, truncated = generator.random((2, steps, envs)) < 0.2
    return rewards, values, next_values, terminated, terminated | truncated


def compute_n_step_return(rewards, next_values, terminated, done, t, n, gamma):
    """For one environment. It stops early at the end of the episode or of the rollout."""
    last = next(k for k in range(t, t + n) if done[k] or k in (t + n - 1, len(rewards) - 1))
    bootstrap = 0 if terminated[last] else gamma ** (last - t + 1) * next_values[last]
    return sum(gamma ** (k - t) * rewards[k] for k in range(t, last + 1)) + bootstrap


@parametrize_scripts(MONTE_CARLO)
@given(seed=seeds, steps=st.integers(1, 12), gamma=fractions)
def test_reward_to_go(script, seed, steps, gamma):
    rewards = np.random.default_rng(seed).normal(size=steps)
    expected = [sum(gamma**k * reward for k, reward in enumerate(rewards[t:])) for t in range(steps)]
    returns = script.compute_returns([(None, None, reward) for reward in rewards], script.Args(gamma=gamma))
    np.testing.assert_allclose(returns, expected, atol=1e-12)


@parametrize_scripts(BOOTSTRAPPING)
@given(seed=seeds, steps=st.integers(2, 8), envs=st.integers(1, 3), gamma=fractions, lam=fractions)
def test_gae_is_the_weighted_mean_of_n_step_advantages(script, seed, steps, envs, gamma, lam):
    rewards, values, next_values, terminated, done = sample_rollout(seed, steps, envs)
    next_values[:-1] = np.where(done[:-1], next_values[:-1], values[1:])
    expected = -values
    for t, i in np.ndindex(steps, envs):
        columns = rewards[:, i], next_values[:, i], terminated[:, i], done[:, i]
        returns = [compute_n_step_return(*columns, t, n, gamma) for n in range(1, steps + 1)]
        weights = [(1 - lam) * lam**k for k in range(steps - 1)] + [lam ** (steps - 1)]
        expected[t, i] += np.dot(weights, returns)

    rewards, values, next_values, terminated, done = (
        torch.tensor(column).flatten() for column in (rewards, values, next_values, terminated, done)
    )
    rollout = script.Rollout(None, None, rewards, None, terminated, done)
    args = script.Args(num_envs=envs, gamma=gamma, gae_lambda=lam)
    np.testing.assert_allclose(script.compute_gae(rollout, values, next_values, args), expected.flat, atol=1e-12)


@parametrize_scripts([ppo, ppo_no_tricks])
def test_next_values_are_the_values_of_the_next_observations(script):
    agent, rollout = collect_first_batch(
        script, make_test_args(script, env_id="CartPole-v1", env_kwargs={}, num_steps=50)
    )
    rollout = next(collect_batches(script, agent))  # with statistics, so that all observations differ
    assert 0 < rollout.done.sum() < 50
    next_values = agent.compute_next_values(rollout, agent.value(rollout.obs))
    torch.testing.assert_close(next_values, agent.value(rollout.next_obs))


@given(seed=seeds, steps=st.integers(4, 20), capacity=st.integers(4, 9), n=st.integers(1, 4), gamma=fractions)
def test_the_replay_buffer_gives_n_step_targets(seed, steps, capacity, n, gamma):
    rewards, _, next_values, terminated, done = sample_rollout(seed, steps, 2)
    settings = dict(num_envs=2, buffer_size=2 * capacity, n_step=n, gamma=gamma, batch_size=400)
    args = make_test_args(ddpg, env_id="toy/Counter-v0", **settings)
    buffer = ddpg.ReplayBuffer(ddpg.make_env(args), args)
    for t in range(steps):
        ids = np.array([[2.0 * t], [2.0 * t + 1]])  # an observation encodes its step and environment
        columns = ids + 1e9, -ids, rewards[t], next_values[t, :, None] + 1e9, terminated[t], done[t]
        buffer.add(ddpg.Transitions(*map(torch.tensor, columns)))

    torch.manual_seed(seed)
    batch = buffer.sample(SimpleNamespace(observe=lambda obs: (obs - 1e9).float()))
    indices = [divmod(int(obs), 2) for obs in batch.obs.flatten()]
    assert set(indices) == {(t, i) for t in range(max(0, steps - capacity), steps - n + 1) for i in (0, 1)}
    assert torch.equal(batch.actions, -batch.obs)
    columns = rewards.T, next_values.T, terminated.T, done.T
    expected = [compute_n_step_return(*(column[i] for column in columns), t, n, gamma) for t, i in indices]
    np.testing.assert_allclose(batch.rewards + batch.discounts * batch.next_obs.flatten(), expected, atol=1e-5)
    assert buffer.reward_scale == pytest.approx(np.sqrt(np.mean(rewards**2)))


def check_critic_gradient(script, agent, batch, obs, targets):
    expected = torch.autograd.grad(((agent.value(obs) - targets) ** 2).mean(), list(agent.critic.parameters()))
    compute_gradients(script, agent, batch)
    torch.testing.assert_close([parameter.grad for parameter in agent.critic.parameters()], list(expected))


@parametrize_scripts(BOOTSTRAPPING)
def test_the_critic_descends_its_squared_error_towards_a_fixed_target(script):
    args = make_test_args(script, num_envs=1, num_steps=15, gamma=0.9, gae_lambda=1.0, **ONE_STEP)  # truncated at 10
    agent, rollout = collect_first_batch(script, args)
    columns = rollout.rewards, agent.value(rollout.next_obs).detach(), rollout.terminated, rollout.done
    targets = torch.stack([compute_n_step_return(*columns, t, 15, 0.9) for t in range(15)])
    check_critic_gradient(script, agent, rollout, rollout.obs, targets)


def test_the_baseline_descends_its_squared_error_towards_the_scaled_return():
    settings = dict(env_id="toy/Counter-v0", env_kwargs={"reward": 4, "max_episode_steps": 3}, num_envs=1, gamma=0.5)
    agent, episodes = collect_first_batch(
        reinforce_baseline, make_test_args(reinforce_baseline, **settings, **ONE_STEP)
    )
    episodes = [[(obs, action, reward * (t + 1)) for t, (obs, action, reward) in enumerate(episodes[0])]]  # 4, 8, 12
    targets = torch.tensor([11.0, 14, 12]) / np.std([4, 10, 17])  # sums of future rewards, and of past ones
    check_critic_gradient(reinforce_baseline, agent, episodes, agent.observe(np.arange(3.0)[:, None]), targets)


@parametrize_scripts(ALL)
def test_gradients_left_by_an_earlier_step_are_cleared(script):
    def overwrite_gradients(optimizer, *_):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = torch.ones_like(parameter)

    expected = train(script)
    with register_optimizer_step_post_hook(overwrite_gradients):
        assert have_same_state(train(script), expected)


@parametrize_scripts([reinforce_baseline, actor_critic, npg, trpo])
def test_the_actor_uses_the_values_from_before_the_critic_is_fitted(script):
    agent, batch = collect_first_batch(script, make_test_args(script, fisher_fraction=1.0))
    actors = []
    for critic_rate in (0.0, 0.1):
        copy = deepcopy(agent)
        groups = [{"params": copy.actor.parameters()}, {"params": copy.critic.parameters(), "lr": critic_rate}]
        torch.manual_seed(0)
        script.update_agent(copy, torch.optim.SGD(groups, lr=0.01), batch, agent.args)
        actors.append(flatten_parameters(copy.actor))
    assert torch.equal(*actors) and not have_same_state(copy.critic, agent.critic)


@parametrize_scripts(NORMALIZING)
@given(seed=seeds, sizes=st.lists(st.integers(1, 20), min_size=2, max_size=6))
def test_running_statistics_equal_those_of_all_samples(script, seed, sizes):
    samples = np.random.default_rng(seed).normal([0, 1e6, 0, 0.1], [3, 1, 1e-20, 0], (sum(sizes), 4))
    stats = script.RunningMeanStd(4)
    for part in torch.tensor(samples).split(sizes):
        stats.update(part)
    np.testing.assert_allclose(stats.mean, samples.mean(0), rtol=0, atol=1e-8)
    np.testing.assert_allclose(stats.std[:3], samples.std(0)[:3], rtol=1e-7)
    assert stats.std[3] == 0  # exactly, or rounding errors would be scaled up to 1


@parametrize_scripts([actor_critic, npg, trpo, ppo])
def test_rewards_are_divided_by_the_deviation_of_the_running_return(script):
    settings = dict(env_id="toy/Counter-v0", env_kwargs={"reward": 4, "max_episode_steps": 3}, gamma=0.5, num_steps=6)
    _, rollout = collect_first_batch(script, make_test_args(script, **settings))
    np.testing.assert_allclose(rollout.rewards, 4 / np.std([4, 6, 7]), rtol=1e-6)  # it restarts at the time limit


@parametrize_scripts(ON_POLICY)
def test_the_update_sees_the_observations_that_the_policy_acted_on(script):
    agent, inputs = make_agent(script, make_test_args(script)), []
    agent.actor.net.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    batches = collect_batches(script, agent)
    for _ in range(2):
        inputs.clear()
        batch = next(batches)
        expected = sorted(torch.cat(inputs).tolist())
        inputs.clear()
        compute_gradients(script, agent, batch)
        assert sorted(inputs[0].tolist()) == expected


@parametrize_scripts(BOOTSTRAPPING)
def test_advantages_are_normalized(script):
    agent, rollout = collect_first_batch(script, make_test_args(script, gamma=0.0, fisher_fraction=1.0, **ONE_STEP))
    agent.critic[-1].weight.data.zero_()  # the advantage is now the reward minus a constant
    actors = []
    for rewards in (rollout.rewards, 50 + 8 * rollout.rewards):
        copy = deepcopy(agent)
        optimizer = torch.optim.SGD(copy.actor.parameters(), lr=0.1)
        script.update_agent(copy, optimizer, rollout._replace(rewards=rewards), agent.args)
        actors.append(flatten_parameters(copy.actor))
    torch.testing.assert_close(*actors, atol=1e-3, rtol=0)
    assert (actors[0] - flatten_parameters(agent.actor)).abs().max() > 1e-2


@parametrize_scripts(ON_POLICY)
@pytest.mark.parametrize("actions", ["discrete", "vector"])
def test_samples_follow_the_distribution_that_the_update_assumes(script, actions):
    args = make_test_args(script, env_id="toy/Spaces-v0", env_kwargs={"actions": actions}, initial_std=0.3)
    actor, obs = make_agent(script, args).actor.requires_grad_(False), torch.zeros(40_000, 3)
    outputs = torch.tensor([1.0, -1.0, 0.2])[: len(actor.net[-1].bias)]
    actor.net[-1].weight.zero_()
    actor.net[-1].bias.copy_(outputs)
    samples = actor(obs).sample()
    if actions == "discrete":
        np.testing.assert_allclose(samples.bincount() / len(obs), outputs.softmax(0), atol=0.01)
        log_prob = outputs.log_softmax(0)[samples[0]]
    else:
        np.testing.assert_allclose([samples.mean(0), samples.std(0)], [outputs, [0.3, 0.3]], atol=0.01)
        log_prob = (-(((samples[0] - outputs) / 0.3) ** 2) / 2 - np.log(0.3 * np.sqrt(2 * np.pi))).sum()
    torch.testing.assert_close(actor(obs[:1]).log_prob(samples[:1]), log_prob[None])
