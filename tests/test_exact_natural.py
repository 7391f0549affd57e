"""The natural gradient against an explicit Fisher matrix, and TRPO's line search."""

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.func import functional_call, jacrev

from helpers import flatten_parameters, make_agent, make_test_args, npg, parametrize_scripts, trpo

parametrize_policies = pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v4"])


def make_problem(script, env_id, **settings):
    """Return the arguments of update_actor: a small actor in float64, away from its initial weights, and a batch."""
    args = make_test_args(script, env_id=env_id, hidden_size=3, fisher_fraction=1.0, **settings)
    actor = make_agent(script, args).actor.double()
    for parameter in actor.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    obs = torch.randn(32, actor.net[0].in_features, dtype=torch.float64)
    return actor, obs, actor(obs).sample(), torch.randn(32, dtype=torch.float64), args


def build_fisher_matrix(actor, obs):
    """The mean over states of E[score * score^T], from first derivatives alone."""

    def build_block(read, scales):
        parts = jacrev(lambda values: read(functional_call(actor, values, obs)))(dict(actor.named_parameters()))
        jacobian = torch.cat([part.flatten(2) for part in parts.values()], dim=2)  # (states, outputs, parameters)
        return torch.einsum("sai,sa,saj->ij", jacobian, scales, jacobian).detach() / len(obs)

    policy = actor(obs)
    if isinstance(policy, Categorical):
        return build_block(lambda p: p.logits, policy.probs)
    return build_block(lambda p: p.mean, 1 / policy.variance) + build_block(lambda p: p.stddev, 2 / policy.variance)


@parametrize_scripts([npg, trpo])
@parametrize_policies
def test_fisher_vector_products_and_conjugate_gradient(script, env_id):
    actor, obs, *_ = make_problem(script, env_id)
    vector = torch.randn_like(flatten_parameters(actor))
    fisher = build_fisher_matrix(actor, obs) + 0.1 * torch.eye(len(vector), dtype=torch.float64)
    multiply = script.make_fisher_vector_product(actor, obs, 0.1)
    torch.testing.assert_close(multiply(vector), fisher @ vector)
    solution = script.solve_conjugate_gradient(multiply, vector, len(vector))
    torch.testing.assert_close(solution, torch.linalg.solve(fisher, vector), rtol=1e-4, atol=1e-4)


@parametrize_scripts([npg, trpo])
def test_conjugate_gradient_solves_n_dimensions_in_n_steps(script):
    scales = torch.tensor([1.0, 10.0, 100.0], dtype=torch.float64)
    torch.testing.assert_close(script.solve_conjugate_gradient(scales.mul, torch.ones_like(scales), 3), 1 / scales)


@parametrize_scripts([npg, trpo])
@pytest.mark.parametrize("curvature", [0, -1])
def test_conjugate_gradient_stops_at_non_positive_curvature(script, curvature):
    assert not script.solve_conjugate_gradient(lambda v: curvature * v, torch.ones(3), 3).any()


@parametrize_scripts([npg, trpo])
@parametrize_policies
def test_the_step_is_the_natural_gradient_sized_to_the_target_kl(script, env_id):
    actor, obs, actions, advantages, args = make_problem(script, env_id, cg_steps=100, target_kl=1e-3)
    objective = (actor(obs).log_prob(actions) * advantages).mean()
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(objective, list(actor.parameters()))])
    fisher = build_fisher_matrix(actor, obs) + args.damping * torch.eye(len(gradient))
    direction, before = torch.linalg.solve(fisher, gradient), flatten_parameters(actor)
    script.update_actor(actor, obs, actions, advantages, args)
    expected = direction * (2e-3 / (direction @ fisher @ direction)).sqrt()
    torch.testing.assert_close(flatten_parameters(actor) - before, expected, rtol=1e-4, atol=1e-6)


@parametrize_scripts([npg, trpo])
@parametrize_policies
def test_the_logged_kl_is_from_the_old_policy_to_the_new(script, env_id):
    actor, obs, actions, advantages, args = make_problem(script, env_id, target_kl=0.3)
    old = actor(obs)
    losses = script.update_actor(actor, obs, actions, advantages, args)
    assert 0 < losses["kl"].item() == pytest.approx(kl_divergence(old, actor(obs)).mean().item())


@parametrize_policies
def test_an_accepted_trpo_step_improves_and_is_within_its_limit(env_id):
    fractions = []
    for seed in range(12):
        limit = [0.01, 0.5, 20][seed % 3]
        actor, obs, actions, advantages, args = make_problem(trpo, env_id, seed=seed, damping=1e-3, target_kl=limit)
        old = actor(obs)
        fractions.append(trpo.update_actor(actor, obs, actions, advantages, args)["step_fraction"])
        new = actor(obs)
        assert 0 < kl_divergence(old, new).mean() <= limit
        assert ((new.log_prob(actions) - old.log_prob(actions)).exp() * advantages).mean() > advantages.mean()
    assert min(fractions) < 1  # some steps did need halving


@parametrize_policies
@pytest.mark.parametrize("gradient_scale", [1e-6, -1], ids=["too long", "descending"])
def test_a_failed_line_search_restores_the_parameters_exactly(env_id, gradient_scale):
    actor, *batch = make_problem(trpo, env_id, target_kl=1e-3, damping=0.1 * gradient_scale**2)
    for parameter in actor.parameters():  # this divides the natural gradient step by gradient_scale
        parameter.register_hook(lambda gradient: gradient_scale * gradient)
    before = flatten_parameters(actor)
    losses = trpo.update_actor(actor, *batch)
    assert torch.equal(flatten_parameters(actor), before) and losses["step_fraction"] == 0


@parametrize_scripts([npg, trpo])
@parametrize_policies
@pytest.mark.parametrize(("advantage_scale", "damping"), [(0, 0.1), (1, -1e3)], ids=["zero gradient", "concave"])
def test_no_step_without_gradient_or_positive_curvature(script, env_id, advantage_scale, damping):
    actor, obs, actions, advantages, args = make_problem(script, env_id, damping=damping)
    before = flatten_parameters(actor)
    losses = script.update_actor(actor, obs, actions, advantage_scale * advantages, args)
    assert torch.equal(flatten_parameters(actor), before) and all(loss.isfinite() for loss in losses.values())


@parametrize_scripts([npg, trpo])
@pytest.mark.parametrize("logits", [(-80, -110), (-np.inf, -np.inf)], ids=["underflow", "masked"])
def test_kl_is_finite_when_a_probability_is_zero(script, logits):
    old, new = (Categorical(logits=torch.tensor([[0.0, logit]])) for logit in logits)
    np.testing.assert_allclose(script.compute_mean_kl(old, new), 0, atol=1e-9)
