"""The scripts' gradient estimators against the exact policy gradient of a tabular MDP."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from examples.lessons.problems import (
    ACTIONS,
    POLICY,
    PROBABILITIES,
    REWARDS,
    STATE_COUNT,
    STATES,
    THREE_STEP_MDP,
    TRANSITIONS,
    ThreeStepEnv,
    compute_moments,
)
from helpers import (
    BOOTSTRAPPING,
    MONTE_CARLO,
    actor_critic,
    compute_gradients,
    make_test_args,
    npg,
    parametrize_scripts,
    reinforce,
    reinforce_baseline,
    trpo,
)


def compute_true_gradient(gamma):
    return THREE_STEP_MDP.compute_gradient(POLICY, gamma)


def build_table(entries):
    layer = nn.Linear(STATE_COUNT, entries.shape[1], bias=False)
    layer.weight.data = torch.tensor(entries.T, dtype=torch.float32).contiguous()
    return layer


def make_tabular_agent(script, values=None, **settings):
    class TabularAgent(script.Agent):
        """Tables for networks, and neither observations nor rewards are scaled."""

        def __init__(self, env, args):
            super().__init__(env, args)
            self.actor.net = build_table(np.log(POLICY))
            true_values = THREE_STEP_MDP.compute_values(POLICY, args.gamma)
            self.critic = build_table((true_values if values is None else values)[:, None])
            self.return_stats = script.RunningMeanStd(1) if script is reinforce_baseline else None
            if self.return_stats:
                self.return_stats.std.fill_(1)
                self.return_stats.count.fill_(1e30)

        def observe(self, flat_obs):
            return torch.as_tensor(flat_obs).float()

    return TabularAgent(ThreeStepEnv(), make_test_args(script, num_minibatches=1, update_epochs=1, **settings))


def estimate_gradient(script, agent, batch):
    """Return the first gradient that update_agent computes for the table of logits, as an ascent direction."""
    gradients = []
    with agent.actor.net.weight.register_hook(gradients.append):
        compute_gradients(script, agent, batch)
    return gradients[0].T.numpy() * (1 if script in (npg, trpo) else -1)  # the others descend a loss


def compute_mean_and_variance(script, **settings):
    estimates = []
    for states, actions in zip(STATES, ACTIONS, strict=True):
        episode = list(zip(np.eye(STATE_COUNT)[states], actions, REWARDS[states, actions], strict=True))
        estimates.append(estimate_gradient(script, make_tabular_agent(script, num_envs=1, **settings), [episode]))
    assert PROBABILITIES.sum() == pytest.approx(1)
    return compute_moments(np.array(estimates))


def test_the_closed_form_is_the_gradient_of_the_value():
    logits = torch.tensor(np.log(POLICY), requires_grad=True)
    transitions = torch.einsum("sa,sat->st", logits.softmax(1), torch.tensor(TRANSITIONS))
    rewards = (logits.softmax(1) * torch.tensor(REWARDS)).sum(1)
    torch.linalg.solve(torch.eye(STATE_COUNT) - 0.9 * transitions, rewards)[0].backward()
    np.testing.assert_allclose(compute_true_gradient(0.9), logits.grad)


def test_three_estimators_are_unbiased_and_their_variance_falls_in_order():
    episode = compute_mean_and_variance(reinforce, gamma=1.0, estimator="episode")
    to_go = compute_mean_and_variance(reinforce, gamma=1.0, estimator="to-go")
    baseline = compute_mean_and_variance(reinforce_baseline, gamma=1.0)
    for mean, _ in (episode, to_go, baseline):
        np.testing.assert_allclose(mean, compute_true_gradient(1.0), atol=1e-5)
    assert episode[1] > to_go[1] > baseline[1]


def test_with_a_discount_causality_keeps_the_gradient_and_reduces_the_variance():
    episode = compute_mean_and_variance(reinforce, gamma=0.7, estimator="episode")
    causal = compute_mean_and_variance(reinforce, gamma=0.7, estimator="causal")
    for mean, _ in (episode, causal):
        np.testing.assert_allclose(mean, compute_true_gradient(0.7), atol=1e-5)
    assert episode[1] > causal[1]


@parametrize_scripts(MONTE_CARLO)
def test_the_default_estimator_discounts_rewards_but_not_visits(script):
    mean, _ = compute_mean_and_variance(script, gamma=0.7)
    expected = THREE_STEP_MDP.compute_occupancy(POLICY, 1.0) * THREE_STEP_MDP.compute_advantages(POLICY, 0.7)
    np.testing.assert_allclose(mean, expected, atol=1e-5)


def test_a_wrong_baseline_adds_no_bias():
    mean, _ = compute_mean_and_variance(reinforce_baseline, values=np.array([5.0, -3, 2, 9, 0]), gamma=1.0)
    np.testing.assert_allclose(mean, compute_true_gradient(1.0), atol=1e-5)


@parametrize_scripts(BOOTSTRAPPING)
@pytest.mark.parametrize("gae_lambda", [0.0, 0.6, 1.0])
def test_with_true_values_every_objective_has_the_policy_gradient(script, gae_lambda):
    """The rollout holds each episode in exact proportion to its probability, so its mean is the expectation."""
    counts = (1024 * PROBABILITIES).astype(int)
    assert counts.sum() == 1024
    states, actions = (torch.tensor(column.repeat(counts, axis=0).T.flatten()) for column in (STATES, ACTIONS))
    obs, rewards = torch.eye(STATE_COUNT)[states], torch.tensor(REWARDS).float()[states, actions]
    rollout = script.Rollout(obs, actions, rewards, obs.roll(-1024, 0), states >= 3, states >= 3)

    agent = make_tabular_agent(script, num_envs=1024, gamma=1.0, gae_lambda=gae_lambda, clip_grad=False, cg_steps=1)
    with torch.no_grad():
        advantages = script.compute_gae(rollout, agent.value(obs), agent.value(rollout.next_obs), agent.args)
    scale = advantages.std(correction=0).item() * (1 if script is actor_critic else 3)  # a sum or a mean over 3 steps
    np.testing.assert_allclose(scale * estimate_gradient(script, agent, rollout), compute_true_gradient(1.0), atol=1e-4)


@parametrize_scripts(MONTE_CARLO)
def test_episodes_that_the_script_collects_average_to_the_gradient(script):
    script.seed_generators(0, 0)
    agent = make_tabular_agent(script, gamma=1.0, num_envs=8000)
    envs = [gym.wrappers.FlattenObservation(ThreeStepEnv()) for _ in range(100)]
    logger = SimpleNamespace(log_step=lambda info: None)
    episodes = [episode for _ in range(80) for episode in script.collect_episodes(agent, envs, logger)]
    _, variance = compute_mean_and_variance(script, gamma=1.0)
    error = np.linalg.norm(estimate_gradient(script, agent, episodes) - compute_true_gradient(1.0))
    assert error < 3 * np.sqrt(variance / 8000) < 0.5 * np.linalg.norm(compute_true_gradient(1.0))
