"""Apply each patch in examples/recipes to a copy of its script, and check the recipe's claim."""

import gc
import importlib.util
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete

from examples.recipes.recipe_envs import MatchEnv
from helpers import ROOT, read_scalars

PATCHES = {path.stem: path for path in sorted((ROOT / "examples/recipes").glob("*.patch"))}
ENVS = "examples.recipes.recipe_envs"
DOCS = (ROOT / "docs/recipes.md").read_text()

# These settings learn small tasks in seconds, and keep the thresholds below independent of the scripts' defaults.
FAST_PPO = dict(hidden_size=32, num_envs=16, num_steps=32, num_minibatches=2, update_epochs=4, eval_episodes=5)
FAST_PPO |= dict(learning_rate=3e-3, critic_learning_rate=3e-3, gamma=0.99, gae_lambda=0.85, clip_coef=0.25, ent_coef=0)
FAST_DDPG = dict(hidden_size=32, num_envs=8, learning_starts=400, batch_size=64, update_every=4, policy_frequency=2)
FAST_DDPG |= dict(learning_rate=3e-3, critic_learning_rate=3e-3, gamma=0.5, n_step=1, tau=0.02, eval_episodes=5)
TINY = dict(hidden_size=8, num_envs=2, total_timesteps=64, eval_episodes=1, env_kwargs='{"max_episode_steps": 10}')
TINY_BY_SCRIPT = {
    "recipe_ppo": TINY | dict(num_steps=8, num_minibatches=2, update_epochs=2),
    "recipe_ddpg": TINY | dict(learning_starts=16, batch_size=8, update_every=4),
}


class TargetEnv(MatchEnv):
    """The reward is minus the distance from the action to the observation, as a fraction of the bounds' range."""

    def step(self, action):
        assert action in self.action_space
        distances = np.abs(action - self.target) / (self.action_space.high - self.action_space.low)
        self.target = self.observation_space.sample()
        return self.target, -distances.mean(), False, False, {}


class GlobalRandomEnv(gym.Env):
    observation_space = Box(0, 1, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.random.random(1), {}


ASYMMETRIC_BOX = Box(np.float32([-1, 10]), np.float32([3, 11]))
gym.register("RecipeTarget-v0", lambda space=ASYMMETRIC_BOX: TargetEnv(space), max_episode_steps=10)
gym.register("RecipeGlobalRandom-v0", GlobalRandomEnv, max_episode_steps=10)


def apply_patch(name, directory):
    """Return the path of a patched copy of the recipe's script."""
    (filename,) = re.findall(r"^\+\+\+ b/(.+)$", PATCHES[name].read_text(), re.MULTILINE)
    directory.mkdir()
    shutil.copy(ROOT / filename, directory)
    environment = os.environ | {"GIT_CEILING_DIRECTORIES": str(directory.parent)}  # ignore an enclosing repository
    subprocess.run(["git", "apply", PATCHES[name]], cwd=directory, env=environment, check=True)
    assert (directory / filename).read_text() != (ROOT / filename).read_text()
    return directory / filename


def import_script(path):
    """The module stays out of sys.modules, where it would replace the unpatched script for other tests."""
    spec = importlib.util.spec_from_file_location(f"recipe_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(sys.modules, spec.name, module)  # dataclass looks its module up
        spec.loader.exec_module(module)
    return module


@pytest.fixture
def load_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # parse_args appends to it
    multiprocessing.set_forkserver_preload(["ppo"])  # or each worker of async_envs would import torch again

    def load(name):
        if name == "envpool":
            pytest.importorskip("envpool")
        return import_script(apply_patch(name, tmp_path / name))

    return load


@pytest.fixture
def plain_ppo():
    return import_script(ROOT / "ppo.py")


def parse_commands(script, name, monkeypatch):
    """Return the Args of each python command in the patch's opening text."""
    commands = re.findall(r"^    python (.+)$", PATCHES[name].read_text().split("diff --git")[0], re.MULTILINE)
    assert commands
    parsed = []
    for command in commands:
        monkeypatch.setattr(sys, "argv", shlex.split(command))
        assert sys.argv[0] == os.path.basename(script.__file__)
        parsed.append(script.parse_args(script.Args()))
    return parsed


def make_tiny_args(script, **settings):
    return script.Args(**TINY_BY_SCRIPT[script.__name__] | settings)


def train_and_evaluate(script, env_id, total_timesteps, run_dir="run", **settings):
    """Return the trained agent and its mean evaluation return."""
    settings = {"recipe_ppo": FAST_PPO, "recipe_ddpg": FAST_DDPG}[script.__name__] | settings
    agent = script.train(script.Args(env_id=env_id, total_timesteps=total_timesteps, run_dir=run_dir, **settings))
    return agent, read_scalars(run_dir)["eval/episodic_return"][1].item()


def has_equal_state(first, second):
    second_state = second.state_dict()
    return all(torch.equal(tensor, second_state[name]) for name, tensor in first.state_dict().items())


# ---- All recipes ----


@pytest.mark.parametrize("name", PATCHES)
def test_patch_applies_and_is_documented(name, tmp_path):
    path = apply_patch(name, tmp_path / name)
    compile(path.read_text(), path, "exec")
    assert f"    git apply examples/recipes/{name}.patch\n" in PATCHES[name].read_text()
    assert f"(../examples/recipes/{name}.patch)" in DOCS


@pytest.mark.parametrize("name", PATCHES)
def test_command_is_reproducible_and_its_run_loads_and_resumes(name, load_recipe, monkeypatch):
    script = load_recipe(name)
    for index, command_args in enumerate(parse_commands(script, name, monkeypatch)):
        args = make_tiny_args(script, env_id=command_args.env_id, run_dir=f"first{index}")
        agent = script.train(args)
        assert "eval/episodic_return" in read_scalars(args.run_dir)
        assert has_equal_state(agent, script.train(replace(args, run_dir=f"second{index}")))

        loaded = script.load_agent(args.run_dir)
        assert has_equal_state(agent, loaded)
        with script.make_env(loaded.args) as env:
            observation, _ = env.reset(seed=0)
            assert loaded.act(observation, greedy=True) in env.action_space
            np.testing.assert_array_equal(loaded.act(observation, greedy=True), agent.act(observation, greedy=True))

        resumed = script.train(script.Args(resume=args.run_dir, total_timesteps=128, run_dir=f"resumed{index}"))
        assert read_scalars(f"resumed{index}")["charts/episodic_return"][0].min() > 64
        assert not has_equal_state(agent.actor, resumed.actor)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("name", PATCHES)
def test_signal_stops_training_and_saves(name, signal_number, load_recipe, monkeypatch):
    script = load_recipe(name)
    env_id = parse_commands(script, name, monkeypatch)[0].env_id
    other_children = set(multiprocessing.active_children())
    signal_steps = []

    def send_signal(agent, global_step):
        signal_steps.append(global_step)
        for process in set(multiprocessing.active_children()) - other_children:  # Ctrl-C reaches the workers too
            os.kill(process.pid, signal_number)
            process.join(timeout=0.1)
            assert process.is_alive()
        signal.raise_signal(signal_number)

    with pytest.raises(KeyboardInterrupt, match="stopped by a signal"):
        script.train(make_tiny_args(script, env_id=env_id, run_dir="run"), callback=send_signal)
    assert signal_steps == [script.load_checkpoint("run")["step"]]
    assert set(multiprocessing.active_children()) <= other_children


# ---- Each recipe's claim ----


def test_action_masks_prevent_illegal_actions(load_recipe, plain_ppo, monkeypatch):
    taxi_class = type(gym.make("Taxi-v4").unwrapped)
    original_step = taxi_class.step
    is_legal = []

    def record_step(env, action):
        is_legal.append(env.action_mask(env.s)[action])
        return original_step(env, action)

    monkeypatch.setattr(taxi_class, "step", record_step)
    plain_ppo.train(make_tiny_args(plain_ppo, env_id="Taxi-v4"))
    assert not all(is_legal)

    is_legal.clear()
    train_and_evaluate(load_recipe("action_masks"), "Taxi-v4", 8192)
    assert len(is_legal) > 8192  # the evaluation's steps are included
    assert all(is_legal)


def test_action_masks_apply_in_the_update(load_recipe):
    script = load_recipe("action_masks")
    with ExitStack() as stack:
        args, env, agent = script.initialize(make_tiny_args(script, env_id="Taxi-v4"), None, stack)
        logger = script.Logger(agent, script.make_optimizer(agent), env, None, stack)
        rollouts = script.collect_rollouts(agent, script.VectorEnv(env, args, stack), logger, args)
        next(rollouts)  # so that the observation statistics are not trivial
        rollout = next(rollouts)
    masks = np.array([env.unwrapped.action_mask(state) for state in rollout.obs[:, :500].argmax(1).tolist()])
    np.testing.assert_array_equal(agent.actor(rollout.obs).probs > 0, masks)


@pytest.mark.parametrize("env_name", ["MatchMultiDiscrete-v0", "MatchMultiBinary-v0"])
def test_multi_discrete_learns(env_name, load_recipe):
    _, mean_return = train_and_evaluate(load_recipe("multi_discrete"), f"{ENVS}:{env_name}", 10_000, gamma=0)
    assert mean_return > 8.5  # random actions score 3.4 and 5, and the maximum is 10


@pytest.mark.parametrize(
    ("space", "element_count"),
    [(MultiDiscrete([[2, 3], [1, 2]], start=[[-1, 5], [2, 0]]), 12), (MultiBinary([2, 2]), 16)],
)
def test_multi_discrete_distribution_covers_exactly_the_space(space, element_count, load_recipe):
    script = load_recipe("multi_discrete")
    torch.manual_seed(0)
    agent = script.Agent(MatchEnv(space), script.Args(hidden_size=8))
    policy = agent.actor(torch.zeros(1, gym.spaces.flatdim(space)))  # the initial policy is uniform here
    actions = policy.sample((1000,)).unique(dim=0)
    assert len(actions) == element_count
    assert all(action in space for action in agent.actor.to_env_actions(actions.numpy()))
    assert agent.actor.to_env_actions(policy.mode.detach().numpy())[0] in space
    assert policy.log_prob(actions).exp().sum().item() == pytest.approx(1)
    assert policy.entropy().item() == pytest.approx(np.log(element_count))


def test_beta_policy_learns_inside_the_bounds(load_recipe):
    agent, mean_return = train_and_evaluate(load_recipe("beta_policy"), "RecipeTarget-v0", 10_000, gamma=0)
    assert mean_return > -2  # the best constant action scores -2.5
    policy = agent.actor(torch.zeros(1, 2))
    assert isinstance(policy.base_dist, torch.distributions.Beta)
    actions = agent.actor.to_env_actions(np.float32([[0, 0], [0.25, 0.5], [1, 1]]))
    np.testing.assert_array_equal(actions, [[-1, 10], [0, 10.5], [3, 11]])


def test_beta_policy_rejects_unbounded_actions(load_recipe):
    script = load_recipe("beta_policy")
    with pytest.raises(SystemExit, match="must be bounded"):
        script.Agent(TargetEnv(Box(0, np.inf, (2,))), script.Args())


def test_exploration_bonus_solves_the_sparse_task(load_recipe, plain_ppo):
    env_id = f"{ENVS}:CombinationLock-v0"
    _, mean_return = train_and_evaluate(load_recipe("exploration_bonus"), env_id, 40_000)
    assert mean_return > 0.7
    assert set(read_scalars("run")["charts/episodic_return"][1]) == {0, 1}  # the logged return has no bonus
    train_and_evaluate(plain_ppo, env_id, 40_000, "control")
    assert read_scalars("control")["charts/episodic_return"][1].max() == 0


def test_exploration_bonus_trains_only_the_predictor(load_recipe):
    script = load_recipe("exploration_bonus")
    args = make_tiny_args(script)
    with ExitStack() as stack:
        *_, initial = script.initialize(args, None, stack)
    trained = script.train(args)
    assert has_equal_state(initial.random_net, trained.random_net)
    assert not has_equal_state(initial.predictor, trained.predictor)


def test_frame_stacking_solves_cartpole_without_velocities(load_recipe, plain_ppo):
    env_id = f"{ENVS}:PositionCartPole-v0"
    assert train_and_evaluate(load_recipe("frame_stacking"), env_id, 40_000)[1] > 150
    assert train_and_evaluate(plain_ppo, env_id, 40_000, "control")[1] < 80


def test_td3_learns(load_recipe):
    agent, mean_return = train_and_evaluate(load_recipe("td3"), "RecipeTarget-v0", 3000)
    assert mean_return > -1.2  # the best constant action scores -2.5
    assert not has_equal_state(agent.critic, agent.critic2)
    for critic in (agent.critic, agent.critic2, agent.target_critic, agent.target_critic2):
        good_value, bad_value = critic(torch.full((2, 2), 1.5), torch.tensor([[0.9, 0.9], [-0.9, -0.9]]))
        assert good_value > bad_value + 0.3  # the true difference is 0.9


@pytest.mark.parametrize("offsets", [(0, 5), (5, 0)])
def test_td3_target_is_the_minimum_at_a_clipped_noisy_action(offsets, load_recipe):
    script = load_recipe("td3")
    torch.manual_seed(0)
    agent = script.Agent(TargetEnv(ASYMMETRIC_BOX), script.Args(hidden_size=8, policy_noise=0.2, noise_clip=0.5))
    next_actions = []

    def compute_value(actions, offset):
        next_actions.append(actions)
        return actions.sum(1) + offset

    agent.target_actor.forward = lambda obs: torch.tensor([0, 0.9]).expand(len(obs), 2)
    agent.target_critic.forward = lambda obs, actions: compute_value(actions, offsets[0])
    agent.target_critic2.forward = lambda obs, actions: compute_value(actions, offsets[1])
    obs = torch.randn(4000, 2)
    batch = script.Minibatch(obs, obs.tanh(), torch.ones(4000), obs, torch.full((4000,), 0.5))
    losses = script.update_critic(agent, script.make_optimizer(agent), batch, 1.0)

    actions, actions2 = next_actions
    assert torch.equal(actions, actions2)
    assert actions.min(0).values.tolist() == pytest.approx([-0.5, 0.4])
    assert actions.max(0).values.tolist() == pytest.approx([0.5, 1])
    assert actions[:, 0].std().item() == pytest.approx(0.2, abs=0.015)
    expected_loss = ((1 + 0.5 * actions.sum(1)) ** 2).mean().item()  # both critics start at Q = 0
    assert [losses["qf1_loss"].item(), losses["qf2_loss"].item()] == pytest.approx([expected_loss] * 2)


def test_td3_optimizes_both_critics_alike(load_recipe):
    script = load_recipe("td3")
    agent = script.Agent(TargetEnv(ASYMMETRIC_BOX), script.Args(hidden_size=8))
    groups = script.make_optimizer(agent).param_groups
    group_indices = {parameter: index for index, group in enumerate(groups) for parameter in group["params"]}
    for first, second in zip(agent.critic.parameters(), agent.critic2.parameters(), strict=True):
        assert group_indices[first] == group_indices[second]


@pytest.mark.parametrize("env_id", [f"{ENVS}:SlowCartPole-v0", "Pendulum-v1"])
def test_async_envs_train_the_same_weights_in_worker_processes(env_id, load_recipe, plain_ppo):
    script = load_recipe("async_envs")
    other_children = set(multiprocessing.active_children())
    workers = set()
    agent = script.train(
        make_tiny_args(script, env_id=env_id, run_dir="run"),
        callback=lambda *_: workers.update(set(multiprocessing.active_children()) - other_children),
    )
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert has_equal_state(agent, plain_ppo.train(make_tiny_args(plain_ppo, env_id=env_id, run_dir="control")))
    returns, control_returns = (read_scalars(run_dir)["charts/episodic_return"] for run_dir in ("run", "control"))
    np.testing.assert_array_equal(returns, control_returns)


def test_async_envs_seed_the_global_generators_of_each_worker(load_recipe):
    script = load_recipe("async_envs")
    args = make_tiny_args(script, env_id=f"{__name__}:RecipeGlobalRandom-v0")
    observations = []
    for _ in range(2):
        script.seed_generators(args.seed)
        with ExitStack() as stack:
            observations.append(script.ProcessVectorEnv(args, stack).reset()[0])
    np.testing.assert_array_equal(*observations)
    assert observations[0][0] != observations[0][1]


@pytest.mark.filterwarnings("ignore:.*pending call", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_async_envs_save_and_stop_all_workers_after_a_crash(load_recipe):
    script = load_recipe("async_envs")
    other_children = set(multiprocessing.active_children())
    workers = []

    def kill_worker(agent, global_step):
        workers.extend(set(multiprocessing.active_children()) - other_children)
        workers[0].kill()
        workers[0].join()

    with pytest.raises((EOFError, ConnectionError)):
        script.train(make_tiny_args(script, run_dir="run"), callback=kill_worker)
    workers[1].join(timeout=10)
    assert not workers[1].is_alive()
    assert script.load_checkpoint("run")["step"] == 16
    gc.collect()  # finalizing the failed send's buffer warns, which should not be attributed to a later test


def test_envpool_learns_and_logs_whole_episodes(load_recipe):
    assert train_and_evaluate(load_recipe("envpool"), "CartPole-v1", 20_000)[1] > 60  # random actions score 22
    scalars = read_scalars("run")
    np.testing.assert_array_equal(scalars["charts/episodic_return"], scalars["charts/episodic_length"])


def test_envpool_resets_in_the_step_that_ends_an_episode(load_recipe):
    script = load_recipe("envpool")
    args = script.Args(env_id="CartPole-v1", num_envs=3)
    envs = script.PoolVectorEnv(script.make_env(args), args)
    envs.reset()
    episode_count = 0
    for _ in range(50):
        obs, rewards, terminated, _, infos = envs.step([1, 1, 1])
        assert rewards.tolist() == [1, 1, 1]  # a step that only resets has the reward 0
        for index in np.flatnonzero(terminated):
            episode_count += 1
            assert np.abs(obs[index]).max() <= 0.05  # the range of the initial state
            assert abs(infos[index]["final_obs"][2]) > np.radians(12)
    assert episode_count >= 12


# ---- The documentation's example ----


def test_periodic_evaluation_example_keeps_the_best_checkpoint(plain_ppo, tmp_path, monkeypatch):
    (source,) = [block for block in re.findall(r"```python\n(.*?)```", DOCS, re.DOTALL) if "callback=" in block]
    evaluations = []

    def record_episode(agent, env, evaluate_episode=plain_ppo.evaluate_episode):
        episodic_return = evaluate_episode(agent, env)
        evaluations.append((episodic_return, {name: tensor.clone() for name, tensor in agent.state_dict().items()}))
        return episodic_return - 1000 * (len(evaluations) > 10)  # later agents score worse, so the last is not the best

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ppo", plain_ppo)
    monkeypatch.setattr(plain_ppo, "evaluate_episode", record_episode)
    monkeypatch.setattr(sys, "path", [*sys.path])
    flags = "--total-timesteps 30000 --hidden-size 8 --num-envs 16 --num-steps 128 --update-epochs 1 --eval-episodes 0"
    monkeypatch.setattr(sys, "argv", ["example.py", *flags.split()])
    namespace = {}
    exec(source, namespace)

    assert len(evaluations) == 15  # 3 evaluations of 5 episodes
    mean_returns = np.reshape([episodic_return for episodic_return, _ in evaluations[:10]], (2, 5)).mean(1)
    _, expected_state = evaluations[5 * mean_returns.argmax()]
    torch.testing.assert_close(dict(namespace["best_agent"].state_dict()), expected_state, rtol=0, atol=0)
    assert not has_equal_state(namespace["best_agent"], namespace["last_agent"])
