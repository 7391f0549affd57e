"""Hard cases in collection: episode ends, unusual spaces, degenerate batches, threads and random streams."""

import threading
from contextlib import ExitStack
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers import (
    ALL,
    BOOTSTRAPPING,
    MONTE_CARLO,
    ON_POLICY,
    VECTORIZED,
    collect_batches,
    collect_first_batch,
    ddpg,
    flatten_parameters,
    have_same_state,
    make_test_args,
    parametrize_scripts,
    ppo,
    read_scalars,
    reinforce,
    reinforce_baseline,
    train,
)
from toy_envs import OBSERVATIONS, RECEIVED_ACTIONS, ObservationNoise


def make_unnormalized_agent(script, **settings):
    class UnnormalizedAgent(script.Agent):
        def observe(self, flat_obs):
            return torch.as_tensor(flat_obs).float()

    args = make_test_args(script, **settings)
    return UnnormalizedAgent(script.make_env(args), args)


def collect_actions(script, actions):
    """Return 40 actions as they are stored for the update, and as the environment received them."""
    settings = dict(env_kwargs={"actions": actions, "max_episode_steps": 40}, num_envs=1, num_steps=40, initial_std=3.0)
    _, batch = collect_first_batch(script, make_test_args(script, env_id="toy/Spaces-v0", **settings))
    stored = [action for _, action, _ in batch[0]] if script in MONTE_CARLO else batch.actions
    return np.array(stored if script in MONTE_CARLO else stored.numpy()), np.array(RECEIVED_ACTIONS)


@parametrize_scripts(VECTORIZED)
@pytest.mark.parametrize(("length", "limit", "terminates"), [(None, 3, False), (3, 9, True), (3, 3, True)])
def test_an_episodes_end_keeps_its_final_observation_and_its_cause(script, length, limit, terminates):
    env_kwargs = {"length": length, "max_episode_steps": limit}
    agent = make_unnormalized_agent(script, env_id="toy/Counter-v0", env_kwargs=env_kwargs, num_envs=1, num_steps=1)
    steps = list(islice(collect_batches(script, agent), 6))
    assert [step.obs.item() for step in steps] == [0, 1, 2] * 2  # copies, though the environment has only one array
    assert [step.next_obs.item() for step in steps] == [1, 2, 3] * 2
    assert [step.done.item() for step in steps] == [False, False, True] * 2
    assert [step.terminated.item() for step in steps] == [False, False, terminates] * 2


@parametrize_scripts(MONTE_CARLO)
@pytest.mark.parametrize(("length", "limit"), [(None, 3), (3, 9)])
def test_an_episode_ends_at_termination_or_truncation_and_holds_copies(script, length, limit):
    args = make_test_args(script, env_id="toy/Counter-v0", env_kwargs={"length": length, "max_episode_steps": limit})
    _, episodes = collect_first_batch(script, args)
    assert [[obs.item() for obs, _, _ in episode] for episode in episodes] == [[0, 1, 2]] * 4


@parametrize_scripts(MONTE_CARLO)
def test_monte_carlo_batches_hold_one_whole_episode_from_each_environment(script):
    _, episodes = collect_first_batch(script, make_test_args(script, env_id="CartPole-v1", env_kwargs={}))
    assert len(episodes) == 4 and len(set(map(len, episodes))) > 1
    env = gym.make("CartPole-v1").unwrapped
    for episode in episodes:  # replay it
        env.reset()
        env.state = episode[0][0].astype(float)
        assert [env.step(action)[2] for _, action, _ in episode] == [False] * (len(episode) - 1) + [True]


def test_short_episodes_are_gathered_into_batches_of_a_minimum_size():
    steps = []
    args = reinforce_baseline.Args("toy/Counter-v0", '{"length": 1}', total_timesteps=768, eval_episodes=0)
    reinforce_baseline.train(args, callback=lambda _, global_step: steps.append(global_step))
    assert steps == [256, 512, 768]


@parametrize_scripts(BOOTSTRAPPING)
def test_rollouts_are_ordered_by_step_and_continue_where_they_stopped(script):
    agent = make_unnormalized_agent(script, env_id="Hopper-v4", num_envs=9, num_steps=3, num_threads=2)
    first, second = islice(collect_batches(script, agent), 2)
    assert torch.equal(torch.cat([first.obs[9:], second.obs[:9]]), first.next_obs)


@parametrize_scripts(ON_POLICY)
def test_the_environment_gets_a_legal_action_and_the_update_gets_the_sample(script):
    stored, received = collect_actions(script, "uneven")
    assert 2 < abs(stored).max() < 20
    expected = np.tanh(stored) if getattr(script.Args, "squash_actions", False) else stored.clip(-1, 1)
    np.testing.assert_allclose((received - [5, 0]) / [5, 0.01], expected, atol=1e-5)


@parametrize_scripts(ON_POLICY)
@pytest.mark.parametrize("actions", ["unbounded", "finfo"])
def test_unbounded_actions_are_centered_on_a_legal_value_and_not_squashed(script, actions):
    stored, received = collect_actions(script, actions)
    np.testing.assert_allclose(received, np.maximum(stored + [0, 5], [-np.inf, 5]), rtol=1e-6)


@parametrize_scripts(ON_POLICY)
def test_discrete_actions_count_from_their_start(script):
    stored, received = collect_actions(script, "discrete")
    assert set(received) == {-1, 0, 1} and np.array_equal(received, stored - 1)


@parametrize_scripts(ALL)
@pytest.mark.parametrize(
    ("observations", "actions"), [*((name, "vector") for name in OBSERVATIONS), ("dict", "matrix"), ("tuple", "scalar")]
)
def test_any_space_trains_and_the_agent_takes_raw_observations(script, observations, actions):
    env_kwargs = {"observations": observations, "actions": actions, "max_episode_steps": 4}
    agent = train(script, env_id="toy/Spaces-v0", env_kwargs=env_kwargs, total_timesteps=64)
    env = script.make_env(agent.args)
    observation, _ = env.reset()
    assert env.action_space.contains(np.asarray(agent.act(observation)))
    np.testing.assert_array_equal(agent.act(observation, greedy=True), agent.act(observation, greedy=True))
    if observations == "vector":
        assert np.array_equal(agent.act(observation), agent.act(observation)) == (script is ddpg)


@parametrize_scripts(ALL)
def test_standard_environments(script):
    discrete = [] if script is ddpg else ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1"]
    for env_id in [*discrete, "Pendulum-v1", "Walker2d-v4", "Walker2d-v5"]:
        assert flatten_parameters(train(script, env_id=env_id, run_dir=env_id)).isfinite().all()
        assert read_scalars(env_id)["eval/episodic_return"][0] >= 128


@parametrize_scripts(ALL)
def test_an_info_may_be_reused_and_ragged_and_its_success_is_logged(script):
    train(script, env_id="toy/AwkwardInfo-v0", eval_episodes=3, run_dir="run")
    scalars = read_scalars("run")
    assert scalars["charts/episodic_return"][1].tolist() == [4] * 32
    assert scalars["charts/success_rate"][1].tolist() == ([0] * 4 + [1] * 4) * 4


@pytest.mark.parametrize(("script", "limit"), [(reinforce, {"max_episode_steps": -1}), (ppo, {})], ids=["-1", "none"])
def test_no_episode_is_cut_without_a_time_limit(script, limit):
    settings = dict(env_kwargs={"length": 12_000} | limit, num_envs=1, num_steps=6000, total_timesteps=12_000)
    train(script, env_id="toy/FinalReward-v0", eval_episodes=int(script is ppo), run_dir="run", **settings)
    scalars = read_scalars("run")
    assert scalars["charts/episodic_length"][1].tolist() == [12_000] and scalars["charts/episodic_return"][1] in (2, 3)
    assert scalars.get("eval/episodic_return", [0, 2])[1] in (2, 3)


def test_rollouts_train_on_an_endless_episode_and_the_evaluation_stops_with_a_message(capsys):
    class QuickAgent(ppo.Agent):
        def act(self, observation, greedy=False):
            return np.zeros(1)

    agent = train(ppo, QuickAgent, env_id="toy/Counter-v0", env_kwargs={}, eval_episodes=10, run_dir="run")
    assert "not ended after 100000 steps: set max_episode_steps" in capsys.readouterr().out
    assert have_same_state(ppo.load_agent("run"), agent) and "eval/episodic_return" not in read_scalars("run")


@parametrize_scripts(MONTE_CARLO)
def test_reinforce_stops_an_endless_episode_with_a_message_and_keeps_what_it_has_learned(script, monkeypatch):
    check = script.check_episode_length
    monkeypatch.setattr(script, "check_episode_length", lambda env, length: check(env, 1000 * length))  # for speed
    first = train(script, env_id="toy/Counter-v0", run_dir="first")
    with pytest.raises(SystemExit, match="100000 steps: set max_episode_steps"):
        train(script, env_id="toy/Counter-v0", env_kwargs={}, resume="first", run_dir="second", total_timesteps=999)
    assert have_same_state(script.load_agent("second"), first)


@parametrize_scripts(ALL)
def test_a_time_limit_above_the_length_limit_is_respected(script):
    script.check_episode_length(gym.make("toy/Counter-v0", max_episode_steps=10**6), 200_000)
    with pytest.raises(SystemExit):
        script.check_episode_length(gym.make("toy/Counter-v0"), 200_000)


@parametrize_scripts([reinforce, ppo])
def test_cliff_walking_finishes(script):
    agent = train(script, env_id="CliffWalking-v1", env_kwargs={}, num_envs=1, eval_episodes=0)
    assert flatten_parameters(agent).isfinite().all()


@parametrize_scripts(ALL)
@pytest.mark.parametrize("reward", [0, 1])
def test_equal_advantages_constant_features_and_single_samples_leave_finite_weights(script, reward):
    settings = dict(num_envs=1, num_steps=2, num_minibatches=2, batch_size=1, learning_starts=0, total_timesteps=20)
    agent = train(script, env_id="toy/Counter-v0", env_kwargs={"length": 1, "reward": reward}, **settings)
    assert flatten_parameters(agent).isfinite().all()


@parametrize_scripts(ALL)
def test_no_two_environments_share_a_random_stream(script):
    seeds = []

    class SeedRecorder(gym.spec("toy/Tracking-v0").entry_point):
        def reset(self, *, seed=None, options=None):
            seeds.extend([] if seed is None else [seed])
            return super().reset(seed=seed)

    gym.registry["toy/SeedRecorder-v0"] = gym.envs.registration.EnvSpec("toy/SeedRecorder-v0", SeedRecorder)
    settings = dict(env_id="toy/SeedRecorder-v0", num_envs=16)
    train(script, seed=1, run_dir="first", **settings)
    train(script, seed=2, **settings)
    train(script, seed=1, resume="first", total_timesteps=256, **settings)
    assert len(set(seeds)) == len(seeds) >= 51


@parametrize_scripts(ALL)
@pytest.mark.parametrize(
    ("env_id", "env_kwargs"),
    [("Hopper-v4", {}), ("toy/GlobalRandom-v0", {}), ("toy/Spaces-v0", {"is_seeded": False, "observations": "dict"})],
)
def test_the_same_seed_gives_the_same_agent_with_or_without_evaluation_in_a_callback(script, env_id, env_kwargs):
    def evaluate(agent, global_step):
        with script.make_env(agent.args) as env:
            returns.append(script.evaluate_episode(agent, env))

    returns = []
    settings = dict(env_id=env_id, env_kwargs=env_kwargs | {"max_episode_steps": 10}, total_timesteps=96)
    expected = train(script, eval_episodes=0, **settings)
    assert have_same_state(train(script, callback=evaluate, eval_episodes=3, **settings), expected)
    assert len(returns) >= 3
    assert not have_same_state(train(script, seed=2, **settings), expected)


@parametrize_scripts(VECTORIZED)
@pytest.mark.parametrize("env_id", ["Hopper-v4", "toy/WrappedHopper-v0", "toy/NoisyHopper-v0"])
def test_the_result_is_independent_of_num_threads(script, env_id):
    settings = dict(env_id=env_id, num_envs=13, total_timesteps=200, eval_episodes=0)
    assert have_same_state(train(script, num_threads=1, **settings), train(script, num_threads=3, **settings))
    assert ObservationNoise.threads <= {threading.main_thread()}


@parametrize_scripts([ppo, ddpg])
@pytest.mark.parametrize(
    ("env_id", "render_mode", "group_count"),
    [("Hopper-v4", None, 3), ("Hopper-v4", "rgb_array", 1), ("Pendulum-v1", None, 1), ("toy/NoisyHopper-v0", None, 1)],
)
def test_only_plain_mujoco_environments_step_on_threads(script, env_id, render_mode, group_count):
    args = make_test_args(script, env_id=env_id, env_kwargs={"render_mode": render_mode}, num_envs=13, num_threads=3)
    threads = set()
    with ExitStack() as stack:
        envs = script.VectorEnv(script.make_env(args), args, stack)
        for group in envs.groups:
            group.envs[0] = gym.wrappers.TransformReward(group.envs[0], lambda _: threads.add(threading.get_ident()))
        envs.reset()
        envs.step(np.zeros((13, *group.single_action_space.shape), np.float32))
    assert len(envs.groups) == group_count and (len(threads) > 1) == (group_count > 1)
