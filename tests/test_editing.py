"""Ordinary research edits to a copy of a script take effect."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from examples import watch
from helpers import (
    ALL,
    ON_POLICY,
    ROOT,
    ddpg,
    have_same_state,
    make_test_flags,
    npg,
    parametrize_scripts,
    ppo,
    read_scalars,
    train,
    trpo,
)
from toy_envs import RECEIVED_ACTIONS

MAKE_ENV_END = "    return env  # add wrappers here"


@pytest.fixture
def edit_copy(monkeypatch):
    def import_edited_copy(script, *replacements):
        """Write the script, under its own name, to edited/ with each (old, new) applied, and import it."""
        source = (ROOT / f"{script.__name__}.py").read_text()
        for old, new in replacements:
            assert old in source
            source = source.replace(old, new, 1)
        path = Path("edited", f"{script.__name__}.py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(source)
        spec = importlib.util.spec_from_file_location("edited_copy", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        return module

    return import_edited_copy


@parametrize_scripts(ON_POLICY)
def test_a_mask_in_the_actor_changes_sampling_and_log_probabilities(script, edit_copy):
    copy = edit_copy(script, ("logits=self.net(obs)", "logits=self.net(obs) + torch.tensor([0, -math.inf, 0])"))
    env_kwargs = {"actions": "discrete", "max_episode_steps": 8}
    train(copy, env_id="toy/Spaces-v0", env_kwargs=env_kwargs, run_dir="run")
    assert set(np.array(RECEIVED_ACTIONS)) == {-1, 1}
    assert read_scalars("run")["losses/entropy"][1, 0] == pytest.approx(np.log(2), abs=0.02)


@parametrize_scripts(ON_POLICY)
def test_a_state_dependent_deviation_in_the_actor_changes_sampling(script, edit_copy):
    copy = edit_copy(script, ("self.log_std.exp()", "self.log_std.exp() * 1e-3 * self.net(obs).exp()"))
    agent = train(copy, env_id="toy/Counter-v0")
    assert 0 < np.std([agent.act(np.zeros(1)) for _ in range(20)]) < 0.01


@parametrize_scripts(ALL)
def test_a_new_layer_with_its_loss_is_trained_annealed_and_saved(script, edit_copy):
    backward = "(loss / reward_scale**2).backward()" if script is ddpg else "loss.backward()"
    copy = edit_copy(
        script,
        ("        self.actor = ", "        self.aux = nn.Linear(1, 1)\n        self.actor = "),
        (backward, f"{backward}; agent.aux.bias.sum().backward()"),
    )
    biases = []
    settings = dict(env_kwargs={"max_episode_steps": 8}, clip_grad=False, total_timesteps=256, run_dir="run")
    train(copy, callback=lambda agent, _: biases.append(agent.aux.bias.item()), **settings)
    steps = -np.diff(biases)
    assert (steps > 0).all() and (steps[-1] < 0.5 * steps[0]) == (script.__name__ != "ppo_no_tricks")
    assert copy.load_agent("run").aux.bias.item() == biases[-1]


@parametrize_scripts(ALL)
def test_a_new_flag_takes_any_value(script, edit_copy, monkeypatch):
    fields = "    aux_coef: float = 0.1\n    aux_steps: int = 5\n    aux_offset: float = 0.0\n"
    copy = edit_copy(script, ("    gamma: float", fields + "    gamma: float"))
    monkeypatch.setattr(sys, "argv", ["", *make_test_flags(script), "--aux-coef=0", "--aux-steps=0", "--aux-offset=-2"])
    args = copy.train(copy.parse_args(copy.Args())).args
    assert (args.aux_coef, args.aux_steps, args.aux_offset) == (0, 0, -2)


@parametrize_scripts(ALL)
def test_a_reward_wrapper_changes_the_training_and_not_the_logged_return(script, edit_copy):
    wrapper = "    env = gym.wrappers.TransformReward(env, lambda reward: -reward)\n"
    edited = train(edit_copy(script, (MAKE_ENV_END, wrapper + MAKE_ENV_END)), env_id="toy/Counter-v0", run_dir="run")
    scalars = read_scalars("run")
    assert set(scalars["charts/episodic_return"][1]) == set(scalars["eval/episodic_return"][1]) == {10}
    assert not have_same_state(edited.actor, train(script, env_id="toy/Counter-v0").actor)


EDITS = {
    "activation": ("activation(), linear[2]", "nn.GELU(), linear[2]"),
    "deviation": ("self.log_std.exp()", "2 * self.log_std.exp()"),
    "sign": ("Normal(self.net(obs)", "Normal(-self.net(obs)"),
    "squashing": ("np.tanh(actions)", "np.sin(3 * actions)"),
    "layer": ("        self.return_stats =", "        self.aux = nn.Linear(1, 1)\n        self.return_stats ="),
    "flag": ("    gamma: float", "    aux_coef: float = 0.1\n    gamma: float"),
    "wrapper": (MAKE_ENV_END, "    env = gym.wrappers.TransformObservation(env, np.negative, None)\n" + MAKE_ENV_END),
}


@pytest.mark.parametrize("edit", EDITS)
def test_watch_refuses_a_run_of_an_edited_copy_until_it_is_given_that_file(edit, edit_copy):
    copy = edit_copy(ppo, EDITS[edit])
    agent = train(copy, learning_rate=0.01, run_dir="run")
    with pytest.raises(SystemExit, match="other code: pass --script"):
        watch.load(Path("run"))
    loaded = watch.load(Path("run"), script=Path("edited/ppo.py"))
    assert list(watch.play(*loaded, 0, True)) == list(watch.play(agent, copy.make_env(agent.args), 0, True))


def test_a_run_of_a_copy_whose_agent_is_unchanged_loads_as_it_is(edit_copy):
    agent = train(edit_copy(ppo, ("- args.ent_coef * entropy", "- 0.1 * entropy")), run_dir="run")
    assert have_same_state(watch.load(Path("run"))[0], agent) and have_same_state(ppo.load_agent("run"), agent)


@parametrize_scripts([npg, trpo, ppo, ddpg])
def test_a_run_of_a_subclass_loads_only_with_that_subclass(script, monkeypatch):
    Path("mine.py").write_text(
        f"import {script.__name__} as script\n"
        "class Agent(script.Agent):\n"
        "    def observe(self, flat_obs): return -super().observe(flat_obs)\n"
    )
    agent_class = watch.import_file(Path("mine.py").resolve()).Agent
    agent = train(script, agent_class, env_id="Hopper-v4", learning_rate=0.01, run_dir="run")
    for load in (script.load_agent, watch.load, lambda path: train(script, resume=path, env_id="Hopper-v4")):
        with pytest.raises(SystemExit, match="act differently"):
            load(Path("run"))
    for loaded in (script.load_agent("run", agent_class), watch.load(Path("run"), script=Path("mine.py"))[0]):
        np.testing.assert_array_equal(loaded.act(np.ones(11), greedy=True), agent.act(np.ones(11), greedy=True))


@pytest.mark.parametrize(
    ("directory", "script", "env_id"),
    [("run", "payload", "Pendulum-v1"), (".", "run.payload", "Pendulum-v1"), (".", "ppo", "run.payload:Pendulum-v1")],
)
def test_watch_runs_no_code_from_the_run_directory(directory, script, env_id, monkeypatch):
    train(ppo, run_dir="run")
    checkpoint = ppo.load_checkpoint("run") | {"script": script}
    checkpoint["args"]["env_id"] = env_id
    torch.save(checkpoint, "run/checkpoint.pt")
    for name in ("payload", "__init__"):
        Path(f"run/{name}.py").write_text("open('executed', 'w')")
    monkeypatch.syspath_prepend(Path(directory).resolve())
    with pytest.raises(SystemExit, match="is inside run"):
        watch.load(Path("run"))
    assert not Path("executed").exists()
