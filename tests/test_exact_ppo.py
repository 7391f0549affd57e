"""PPO's clipping, annealing, and agreement with Stable-Baselines3."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from helpers import (
    ON_POLICY,
    collect_first_batch,
    compute_gradients,
    flatten_parameters,
    make_test_args,
    npg,
    parametrize_scripts,
    ppo,
    ppo_no_tricks,
    read_scalars,
    reinforce,
    train,
    trpo,
)


@parametrize_scripts([ppo, ppo_no_tricks])
@pytest.mark.parametrize("advantage", [2.0, -2.0])
def test_the_gradient_vanishes_exactly_where_the_ratio_has_left_the_clip_range_for_a_gain(script, advantage):
    ratio = torch.tensor([0.1, 0.79, 0.81, 1.0, 1.19, 1.21, 5.0], requires_grad=True)
    (-7 * script.compute_policy_loss(ratio, torch.full((7,), advantage), 0.2)).backward()
    has_gradient = [1, 1, 1, 1, 1, 0, 0] if advantage > 0 else [0, 0, 1, 1, 1, 1, 1]
    np.testing.assert_allclose(ratio.grad, advantage * np.array(has_gradient), rtol=1e-6)


@parametrize_scripts([trpo, ppo])
def test_value_clipping_stops_only_values_that_have_left_the_clip_range_towards_the_target(script):
    values = torch.tensor([-0.5, 0.1, 0.5, 3.0], requires_grad=True)
    (4 * script.compute_value_loss(values, torch.zeros(4), torch.ones(4), script.Args(clip_coef=0.2))).backward()
    np.testing.assert_allclose(values.grad, [-3, -1.8, 0, 4], rtol=1e-6)


@parametrize_scripts([trpo, ppo])
def test_the_optimizer_gets_clipped_gradients(script):
    args = make_test_args(script, max_grad_norm=1e-3, update_epochs=1, num_minibatches=1)
    agent, rollout = collect_first_batch(script, args)
    module = agent if script is ppo else agent.critic
    before = flatten_parameters(module)
    script.update_agent(agent, torch.optim.SGD(module.parameters(), lr=100), rollout, args)
    assert (flatten_parameters(module) - before).norm() == pytest.approx(0.1, rel=1e-3)


@parametrize_scripts([script for script in ON_POLICY if script is not ppo_no_tricks])
def test_step_sizes_fall_linearly_also_across_a_resume(script):
    rates, update_rates, lr_scales = [], [], np.array([1, 0.5, 0.5, 0.25])
    settings = dict(learning_rate=0.01, critic_learning_rate=0.02, callback=lambda *_: update_rates.append(rates[-1]))
    settings |= dict(target_kl=1e-5, damping=1e-3, fisher_fraction=1.0)  # the quadratic model of the KL is then exact
    settings |= dict(env_kwargs={"max_episode_steps": 8})  # so that whole episodes make a batch of 32 too
    with register_optimizer_step_pre_hook(lambda adam, *_: rates.append([group["lr"] for group in adam.param_groups])):
        train(script, total_timesteps=64, run_dir="first", **settings)
        train(script, total_timesteps=128, resume="first", run_dir="second", **settings)
    initial_rates = [0.01] if script in (reinforce, npg, trpo) else [0.01, 0.02]
    np.testing.assert_allclose(update_rates, np.outer(lr_scales, initial_rates))
    if script in (npg, trpo):
        runs = read_scalars("first"), read_scalars("second")
        kls = [s["losses/kl"][1] / s.get("losses/step_fraction", [1, 1])[1] ** 2 for s in runs]
        np.testing.assert_allclose(np.concatenate(kls), 1e-5 * lr_scales, rtol=0.2)


@parametrize_scripts([ppo, ppo_no_tricks])
def test_each_epoch_visits_every_row_once_in_a_new_order(script):
    agent, rollout = collect_first_batch(script, make_test_args(script, num_minibatches=5, norm_obs=False))
    inputs = []
    agent.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    compute_gradients(script, agent, rollout)
    first, second = torch.cat(inputs[:5]).tolist(), torch.cat(inputs[5:]).tolist()
    assert first != second and sorted(first) == sorted(second) == sorted(rollout.obs.tolist())


@parametrize_scripts([ppo, ppo_no_tricks])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_several_epochs_end_where_the_written_out_objective_leads(script, env_id):
    settings = dict(clip_vloss=False, clip_grad=False, recompute_advantages=False, num_minibatches=1, update_epochs=6)
    args = make_test_args(script, env_id=env_id, clip_coef=0.05, ent_coef=0.1, vf_coef=0.01, **settings)
    agent, rollout = collect_first_batch(script, args)
    reference = deepcopy(agent)
    losses = script.update_agent(agent, torch.optim.SGD(agent.parameters(), lr=0.3), rollout, args)

    optimizer = torch.optim.SGD(reference.actor.parameters(), lr=0.3, maximize=True)
    with torch.no_grad():
        old_probs = reference.actor(rollout.obs).log_prob(rollout.actions).exp()
        gae = script.compute_gae(rollout, reference.value(rollout.obs), reference.value(rollout.next_obs), args)
        gae = (gae - gae.mean()) / gae.std(correction=0)
    clipped_count = 0
    for _ in range(6):
        policy = reference.actor(rollout.obs)
        ratio = policy.log_prob(rollout.actions).exp() / old_probs
        clipped_ratio = torch.where(gae > 0, ratio.clamp(max=1.05), ratio.clamp(min=0.95))
        clipped_count += (clipped_ratio != ratio).sum()
        optimizer.zero_grad()
        (clipped_ratio * gae + 0.1 * policy.entropy()).mean().backward()
        optimizer.step()
    assert clipped_count > 0, "or this would not test the clip"
    assert losses["clipfrac"] == ((ratio < 0.95) | (ratio > 1.05)).float().mean()
    torch.testing.assert_close(flatten_parameters(agent.actor), flatten_parameters(reference.actor))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_advantages_losses_and_weights_agree_with_stable_baselines3(env_id):
    sb3 = pytest.importorskip("stable_baselines3")
    settings = dict(num_steps=40, num_minibatches=1, update_epochs=5, clip_coef=0.05, ent_coef=0.02)
    args = make_test_args(ppo_no_tricks, env_id=env_id, env_kwargs={"max_episode_steps": 15}, **settings)
    agent, rollout = collect_first_batch(ppo_no_tricks, args)
    rollout = rollout._replace(rewards=rollout.rewards / 10)
    peer = sb3.PPO(
        "MlpPolicy",
        sb3.common.env_util.make_vec_env(env_id, n_envs=4),
        learning_rate=0.1,
        n_steps=40,
        batch_size=160,
        n_epochs=5,
        gamma=args.gamma,
        gae_lambda=args.gae_lambda,
        clip_range=0.05,
        ent_coef=0.02,
        vf_coef=args.vf_coef,
        max_grad_norm=1e9,
        normalize_advantage=False,
        policy_kwargs=dict(net_arch=[8, 8], activation_fn=nn.ReLU, optimizer_class=torch.optim.SGD),
        device="cpu",
    )
    peer.set_logger(sb3.common.logger.Logger(None, []))
    policy, buffer = peer.policy, peer.rollout_buffer
    parameters = nn.ParameterList([*policy.mlp_extractor.value_net.parameters(), *policy.value_net.parameters()])
    parameters.extend([policy.log_std] if env_id == "Pendulum-v1" else [])
    parameters.extend([*policy.mlp_extractor.policy_net.parameters(), *policy.action_net.parameters()])
    nn.utils.vector_to_parameters(flatten_parameters(agent), parameters)

    starts = np.ones(4)
    with torch.no_grad():
        for step in map(ppo_no_tricks.Rollout._make, zip(*(column.split(4) for column in rollout), strict=True)):
            values, log_probs, _ = policy.evaluate_actions(step.obs, step.actions)
            next_values = policy.predict_values(step.next_obs).flatten()
            rewards = step.rewards + args.gamma * next_values * (step.done & ~step.terminated)  # as its collector does
            buffer.add(step.obs.numpy(), step.actions.numpy(), rewards.numpy(), starts, values, log_probs)
            starts = step.done.numpy()
        buffer.compute_returns_and_advantage(next_values, starts)
        advantages = ppo_no_tricks.compute_gae(rollout, agent.value(rollout.obs), agent.value(rollout.next_obs), args)
    np.testing.assert_allclose(advantages, buffer.advantages.flatten(), atol=1e-5)

    # Its own normalization divides by the sample's standard deviation, and ours by the population's.
    buffer.advantages = (buffer.advantages - buffer.advantages.mean()) / buffer.advantages.std()
    losses = ppo_no_tricks.update_agent(agent, torch.optim.SGD(agent.parameters(), lr=0.1), rollout, args)
    peer.train()
    loss = losses["policy_loss"] + args.vf_coef * losses["value_loss"] - 0.02 * losses["entropy"]
    assert loss.item() == pytest.approx(peer.logger.name_to_value["train/loss"], abs=1e-5)
    torch.testing.assert_close(flatten_parameters(agent), flatten_parameters(parameters))
