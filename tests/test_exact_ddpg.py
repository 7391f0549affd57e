"""DDPG's updates, and the optimal controller of a linear-quadratic problem."""

from itertools import islice

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from helpers import collect_batches, collect_first_batch, ddpg, flatten_parameters, make_agent, make_test_args, train
from toy_envs import RECEIVED_ACTIONS, LinearQuadratic


def make_problem():
    """Return an agent whose target networks differ from the trained ones, plain gradient descent, and a minibatch."""
    agent = make_agent(ddpg, make_test_args(ddpg))
    for parameter in agent.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    optimizer = torch.optim.SGD([{"params": group["params"]} for group in ddpg.make_optimizer(agent).param_groups], 1.0)
    return agent, optimizer, ddpg.Minibatch(*(torch.rand(5, *shape) for shape in ([3], [1], [], [3], [])))


def compute_descent_step(loss, module):
    gradients = torch.autograd.grad(loss, list(module.parameters()))
    return flatten_parameters(module) - torch.cat([gradient.flatten() for gradient in gradients])


def test_the_critic_alone_descends_towards_the_target_networks_estimate():
    agent, optimizer, batch = make_problem()
    targets = batch.rewards + batch.discounts * agent.target_critic(batch.next_obs, agent.target_actor(batch.next_obs))
    expected = compute_descent_step(
        (((agent.critic(batch.obs, batch.actions) - targets) / 2) ** 2).mean(), agent.critic
    )
    others = torch.nn.ModuleList([agent.actor, agent.target_actor, agent.target_critic])
    before = flatten_parameters(others)
    ddpg.update_critic(agent, optimizer, batch, reward_scale=2)
    torch.testing.assert_close(flatten_parameters(agent.critic), expected)
    assert torch.equal(flatten_parameters(others), before)


def test_the_actor_alone_ascends_the_critics_gradient():
    agent, optimizer, batch = make_problem()
    critic, actions = flatten_parameters(agent.critic), agent.actor(batch.obs)
    (action_gradient,) = torch.autograd.grad(agent.critic(batch.obs, actions).sum(), actions)  # dQ/da
    expected = compute_descent_step(-(action_gradient * actions).sum() / 5 / 2, agent.actor)
    ddpg.update_actor(agent, optimizer, batch, reward_scale=2)
    torch.testing.assert_close(flatten_parameters(agent.actor), expected)
    assert torch.equal(flatten_parameters(agent.critic), critic)


def test_targets_move_by_the_fraction_tau():
    agent, *_ = make_problem()
    networks = torch.nn.ModuleList([agent.actor, agent.critic])
    targets = torch.nn.ModuleList([agent.target_actor, agent.target_critic])
    expected = 0.9 * flatten_parameters(targets) + 0.1 * flatten_parameters(networks)
    ddpg.update_targets(agent, 0.1)
    torch.testing.assert_close(flatten_parameters(targets), expected)


def test_noise_is_centered_and_scaled_to_each_pair_of_bounds():
    agent = make_agent(ddpg, make_test_args(ddpg, env_id="toy/Spaces-v0", env_kwargs={"actions": "uneven"}))
    agent.actor.net[-2].weight.data.zero_()
    agent.actor.net[-2].bias.data.zero_()
    stored = torch.cat([transitions.actions for transitions in islice(collect_batches(ddpg, agent), 250)])
    offsets = (np.array(RECEIVED_ACTIONS) - [5, 0]) / [5, 0.01]
    np.testing.assert_allclose(stored, offsets, atol=1e-5)
    np.testing.assert_allclose([offsets.mean(0), offsets.std(0) - agent.args.exploration_noise], 0, atol=0.01)


def test_the_buffer_holds_the_action_that_was_executed():
    _, transitions = collect_first_batch(ddpg, make_test_args(ddpg, env_id="toy/Spaces-v0", exploration_noise=5.0))
    np.testing.assert_array_equal(transitions.actions, RECEIVED_ACTIONS)


def test_the_buffer_is_float32_and_no_larger_than_the_run():
    args = make_test_args(ddpg, total_timesteps=100, buffer_size=10**9)
    buffer = ddpg.ReplayBuffer(ddpg.make_env(args), args)
    assert buffer.obs.shape == (25, 4, 3) and buffer.obs.dtype == buffer.rewards.dtype == torch.float32


def test_actions_are_uniform_before_learning_starts_and_the_actors_after_it_or_a_resume():
    settings = dict(env_id="toy/Spaces-v0", learning_starts=400, exploration_noise=0.0, eval_episodes=0)
    train(ddpg, total_timesteps=440, run_dir="first", **settings)
    assert abs(np.std(RECEIVED_ACTIONS[:400], axis=0) - 3**-0.5).max() < 0.05
    assert np.std(RECEIVED_ACTIONS[400:], axis=0).max() < 0.3
    train(ddpg, total_timesteps=600, resume="first", **settings)
    assert np.std(RECEIVED_ACTIONS, axis=0).max() < 0.3


def test_updates_and_learning_rates_follow_their_schedule_also_across_a_resume():
    events, targets = [], []

    def record_update(optimizer, *_):
        groups = optimizer.param_groups
        events.append(("critic" if groups[0]["params"][0].grad is None else "actor", [group["lr"] for group in groups]))

    def record_step(agent, global_step):
        events.append((global_step, None))
        targets.append(agent.target_critic.net[-1].bias.item())

    settings = dict(env_id="toy/Counter-v0", env_kwargs={"reward": 3}, update_every=4, policy_frequency=2)
    settings |= dict(learning_rate=0.01, critic_learning_rate=0.02, callback=record_step)  # 4 steps per collection
    with register_optimizer_step_pre_hook(record_update):
        train(ddpg, total_timesteps=40, run_dir="first", eval_episodes=0, **settings)
        train(ddpg, total_timesteps=56, resume="first", eval_episodes=0, **settings)  # half of 16 steps refill
    names = [name for name, _ in events]
    assert names == ["critic", 36, "critic", "actor", 40, "critic", 52, "critic", "actor", 56]
    assert 0 == targets[0] != targets[1] == targets[2] != targets[3]
    expected = np.outer([8 / 40, 4 / 40, 8 / 56, 4 / 56], [0.01, 0.02, 0.02 * 3])
    np.testing.assert_allclose([rates for name, rates in events if name == "critic"], expected)


def test_approaches_the_riccati_controller():
    a, b, r, gamma = LinearQuadratic.A, LinearQuadratic.B, LinearQuadratic.R, 0.9
    cost = np.eye(2)
    for _ in range(500):
        gain = gamma * b @ cost @ a / (r + gamma * b @ cost @ b)
        cost = np.eye(2) + gamma * a.T @ cost @ (a - np.outer(b, gain))

    settings = dict(env_id="toy/LinearQuadratic-v0", env_kwargs='{"max_episode_steps": 3}', gamma=gamma, num_envs=16)
    settings |= dict(hidden_size=64, batch_size=128, learning_starts=1000, update_every=2, tau=0.1)
    settings |= dict(n_step=1, exploration_noise=0.3)  # longer targets would judge the noisy policy, not the actor's
    train(ddpg, total_timesteps=3500, learning_rate=2e-3, critic_learning_rate=3e-3, run_dir="coarse", **settings)
    agent = train(
        ddpg, total_timesteps=6000, learning_rate=1e-4, critic_learning_rate=3e-4, resume="coarse", **settings
    )
    states = np.random.default_rng(0).uniform(-0.7, 0.7, (200, 2))
    actions = np.array([agent.act(state)[0] for state in states])
    fitted_gain = np.linalg.lstsq(states, -actions, rcond=None)[0]
    assert np.linalg.norm(fitted_gain - gain) < 0.2 * np.linalg.norm(gain)  # looking one step ahead is off by 60%
    assert np.linalg.norm(actions + states @ gain) < 0.35 * np.linalg.norm(states @ gain)
