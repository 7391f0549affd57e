"""Each lesson's point, checked on its numbers, and the page that presents them."""

import importlib
import re
from functools import partial

import numpy as np
import pytest
from matplotlib.image import imread
from scipy.special import expit

from examples import minimal_reinforce
from examples.lessons import (
    deterministic_gradient,
    gae_tradeoff,
    gradient_variance,
    importance_weights,
    natural_gradient,
    overshooting,
    short_corridor,
)
from examples.lessons.plotting import run_lesson
from examples.lessons.problems import (
    POLICY,
    THREE_STEP_MDP,
    ShortCorridor,
    compute_corridor_return,
    compute_moments,
    estimate_gradients,
)
from helpers import NAMES, ROOT, ppo

PAGE = (ROOT / "docs/algorithms.md").read_text(encoding="utf-8")
LESSONS = [path.stem for path in sorted((ROOT / "examples/lessons").glob("*.py")) if b"__main__" in path.read_bytes()]


def test_the_first_program_has_at_most_60_lines_and_solves_cartpole(capsys):
    assert len((ROOT / "examples/minimal_reinforce.py").read_text().splitlines()) <= 60
    minimal_reinforce.train(seed=1)
    returns = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert returns[0] < 50 and 475 <= returns[-1] <= 500


@pytest.mark.parametrize("reward_offset", [-10, 0, 10])
def test_the_four_estimators_are_unbiased_and_their_variance_falls_in_order(reward_offset):
    for weights in gradient_variance.compute_weights(reward_offset).values():
        mean, _ = compute_moments(estimate_gradients(weights))
        np.testing.assert_allclose(mean, THREE_STEP_MDP.compute_gradient(POLICY), atol=1e-12)
    whole, to_go, constant, learned = gradient_variance.compute_variances(reward_offset).values()
    assert whole > to_go > constant > learned


def test_only_the_learned_baseline_cancels_a_reward_offset():
    original, shifted = gradient_variance.compute_variances(0), gradient_variance.compute_variances(10)
    assert shifted.pop("learned baseline") == pytest.approx(original["learned baseline"])
    assert all(shifted[name] > 20 * original[name] for name in shifted)


def test_the_best_lambda_is_0_with_a_good_critic_and_between_0_and_1_with_a_stale_one():
    (good_bias, good_variance), (stale_bias, stale_variance) = (
        np.transpose([gae_tradeoff.compute_errors(values, gae_lambda) for gae_lambda in gae_tradeoff.LAMBDAS])
        for values in gae_tradeoff.CRITICS.values()
    )
    np.testing.assert_allclose([*good_bias, stale_bias[-1]], 0, atol=1e-20)
    assert (np.diff(good_variance) > 0).all() and (np.diff(stale_bias) < 0).all()
    errors = stale_bias + stale_variance
    assert errors.min() < 0.7 * min(errors[0], errors[-1])


def test_the_natural_step_is_the_advantage_difference_scaled_to_the_target_kl():
    theta = natural_gradient.INITIAL_THETA
    p = expit(theta)
    direction = np.array([2 * p[1] - 1, 2])  # Q(s, 1) - Q(s, 0)
    fisher_diagonal = np.array([1, p[0]]) / (1 + p[0]) * p * (1 - p)
    expected = direction * np.sqrt(2 * natural_gradient.ARGS.target_kl / (fisher_diagonal @ direction**2))
    np.testing.assert_allclose(natural_gradient.compute_natural_step(theta), expected, rtol=0.05)  # damping differs


def test_the_natural_gradient_reaches_the_optimum_without_entering_the_plateau():
    path = natural_gradient.compute_path(natural_gradient.compute_natural_step)
    assert len(path) <= 20 and natural_gradient.compute_return(path[-1]) > 1.99
    assert expit(path[:, 0]).min() > 0.45  # the probability of reaching state 1


@pytest.mark.parametrize("learning_rate", [1, natural_gradient.LEARNING_RATE, 30, 100])
def test_the_plain_gradient_enters_the_plateau_at_any_learning_rate(learning_rate):
    path = natural_gradient.compute_path(partial(natural_gradient.compute_plain_step, learning_rate=learning_rate))
    assert natural_gradient.compute_return(path[20]) < 1.01
    assert expit(path[:, 0]).min() < 0.02


def test_all_models_have_the_true_slope_at_the_old_policy():
    changes = overshooting.evaluate_step(1e-5)
    assert changes.pop("kl") < 1e-10
    np.testing.assert_allclose(list(changes.values()), changes["true return"], rtol=1e-4)


def test_the_unclipped_models_overshoot_and_both_limits_stop_at_a_gain():
    true, linear, surrogate, clipped, kl = overshooting.compute_curves().values()
    assert true[-1] < 0 and (np.diff(surrogate) > 0).all() and (np.diff(linear) > 0).all()
    assert (clipped <= surrogate + 1e-12).all()
    for index in (clipped.argmax(), np.flatnonzero(kl <= overshooting.TARGET_KL)[-1]):
        assert 0 < index < true.argmax() and true[index] > 0.5 * true.max()


@pytest.mark.parametrize("length", importance_weights.EPISODE_LENGTHS)
def test_importance_weights_are_unbiased_and_degrade_as_p_leaves_q(length):
    p, q = np.linspace(importance_weights.Q, 0.9, 9), importance_weights.Q
    means, errors, sizes = np.transpose([importance_weights.analyze_estimate(value, length) for value in p])
    np.testing.assert_allclose(means, 2 * p - 1, atol=1e-12)
    np.testing.assert_allclose(sizes, importance_weights.EPISODE_COUNT / (p**2 / q + (1 - p) ** 2 / (1 - q)) ** length)
    assert (np.diff(errors) > 0).all() and (np.diff(sizes) < 0).all()


def test_the_exact_error_of_importance_sampling_matches_a_simulation():
    p, q = 0.7, importance_weights.Q
    is_right = np.random.default_rng(0).random((400, importance_weights.EPISODE_COUNT, 5)) < q
    estimates = (np.where(is_right, p / q, (1 - p) / (1 - q)).prod(2) * (2 * is_right.mean(2) - 1)).mean(1)
    error = np.sqrt(np.mean((estimates - (2 * p - 1)) ** 2))
    assert error == pytest.approx(importance_weights.analyze_estimate(p, 5).error, rel=0.1)


def test_the_corridor_has_the_closed_form_return_and_a_stochastic_optimum():
    for p in (0.05, 0.5, 0.95):
        assert compute_corridor_return(p) == pytest.approx(-2 * (2 - p) / (p * (1 - p)))
    assert short_corridor.find_best_probability() == pytest.approx(2 - np.sqrt(2), abs=1e-4)


@pytest.mark.parametrize(("actions", "is_solved"), [([0] * 9, False), ([1] * 9, False), ([1, 0, 1], True)])
def test_no_constant_action_reaches_the_goal_of_the_corridor(actions, is_solved):
    env = ShortCorridor()
    env.reset()
    steps = [env.step(action)[:3] for action in actions]
    assert steps == [(0, -1, False)] * (len(actions) - 1) + [(0, -1, is_solved)]


@pytest.mark.parametrize("initial_probability", short_corridor.INITIAL_PROBABILITIES)
def test_reinforce_finds_the_optimum_of_the_corridor(initial_probability):
    probabilities = short_corridor.train_policy(initial_probability, seed=1)
    assert probabilities[-1] == pytest.approx(2 - np.sqrt(2), abs=0.03)


def test_the_stochastic_gradient_tends_to_the_deterministic_one_and_its_noise_grows_as_1_over_sigma():
    gradient = deterministic_gradient.compute_deterministic_gradient()
    assert gradient == pytest.approx(np.exp(-0.5))
    sigmas = np.array([1, 0.1, 0.01])
    means, stds = np.transpose([deterministic_gradient.analyze_stochastic_gradient(sigma, 0.3) for sigma in sigmas])
    np.testing.assert_allclose(means, np.exp(-0.5 / (1 + sigmas**2)) / (1 + sigmas**2) ** 1.5)
    assert means[-1] == pytest.approx(gradient, rel=1e-3) and stds[-1] == pytest.approx(0.3 / sigmas[-1], rel=1e-3)
    assert deterministic_gradient.analyze_stochastic_gradient(1e-3, 0)[1] == pytest.approx(2**0.5 * gradient, rel=1e-3)


@pytest.mark.parametrize("name", LESSONS)
def test_each_lesson_saves_the_figure_that_the_page_shows(name, monkeypatch):
    monkeypatch.setattr(short_corridor, "UPDATE_COUNT", 2)
    monkeypatch.setattr("sys.argv", [name, "--output-directory", "figures"])
    run_lesson(importlib.import_module(f"examples.lessons.{name}").plot_lesson)
    assert imread(f"figures/{name}.png").std() > 0.05  # a blank image has 0
    assert f"(lessons/{name}.png)" in PAGE and f"python -m examples.lessons.{name}\n" in PAGE


def test_the_page_names_only_files_functions_and_switches_that_exist():
    links = re.findall(r"\]\(([\w./]+)[)#]", PAGE)
    assert links and [link for link in links if not (ROOT / "docs" / link).exists()] == []
    rows = re.findall(r"^\| \[(\w+)\.py\].*\|(.*)\|$", PAGE, re.MULTILINE)
    assert [script for script, _ in rows] == NAMES
    for script, cell in rows:
        assert set(re.findall(r"`(\w+)`", cell)) <= vars(importlib.import_module(script)).keys()
    switches = {name: value for name, value in vars(ppo.Args()).items() if isinstance(value, bool)}
    expected = {("--no-" if value else "--") + name.replace("_", "-") for name, value in switches.items()}
    assert set(re.findall(r"^\|.*\| `(--[\w-]+)`", PAGE[PAGE.index("## PPO without") :], re.MULTILINE)) == expected
