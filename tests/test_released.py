"""Checkpoints and example programs of the first release, commit 9398675, work unchanged."""

import json

import numpy as np
import pytest
import torch

import helpers
from examples import watch
from helpers import ROOT, have_same_state, ppo, run_example
from released import watch as released_watch

RELEASED = ROOT / "tests/released"
RUNS = sorted(path.parent for path in RELEASED.glob("format_*/*/greedy_actions.jsonl"))


def test_every_script_has_a_released_checkpoint():
    assert {run.name.split("__")[0] for run in RUNS} == set(helpers.NAMES)


@pytest.mark.parametrize("run_dir", RUNS, ids=lambda path: path.name)
def test_a_released_checkpoint_acts_as_it_did_and_resumes(run_dir):
    script = getattr(helpers, run_dir.name.split("__")[0])
    rows = [json.loads(line) for line in (run_dir / "greedy_actions.jsonl").read_text().splitlines()]
    for agent in (script.load_agent(run_dir), watch.load(run_dir)[0], released_watch.load(run_dir)[0]):
        actions = [agent.act(np.float32(row["observation"]), greedy=True) for row in rows]
        np.testing.assert_allclose(actions, [row["action"] for row in rows], atol=1e-5)

    old = script.load_checkpoint(run_dir)
    resumed = script.train(script.Args(resume=run_dir, total_timesteps=old["step"] + 300, run_dir="run"))
    new = script.load_checkpoint("run")
    assert not have_same_state(resumed.actor, agent.actor) and old["args"].keys() <= new["args"].keys()
    assert old["optimizer"]["state"].keys() == new["optimizer"]["state"].keys()
    parameters = [p for p in resumed.parameters() if p.requires_grad]
    for index, state in old["optimizer"]["state"].items():  # Adam matches moments to parameters by position
        assert new["optimizer"]["state"][index]["step"] > state["step"]
    optimizer = script.make_optimizer(resumed) if hasattr(script, "make_optimizer") else torch.optim.Adam(parameters)
    shapes = [parameter.shape for group in optimizer.param_groups for parameter in group["params"]]
    assert all(state["exp_avg"].shape == shapes[index] for index, state in old["optimizer"]["state"].items())


def test_the_released_custom_environment_example_learns():
    assert run_example(RELEASED / "custom_env.py", "--run-dir=run") > -60  # an untrained policy scores below -150


def test_the_released_atari_example_resumes_its_checkpoint():
    pytest.importorskip("ale_py")
    run_dir = RELEASED / "format_1/atari__Atari-v0"
    flags = f"--resume={run_dir}", "--total-timesteps=96", "--eval-episodes=1", "--run-dir=run"
    run_example(RELEASED / "atari.py", *flags)
    old, new = ppo.load_checkpoint(run_dir), ppo.load_checkpoint("run")
    for name in ("trunk.1.weight", "policy_head.weight", "critic.0.weight"):
        assert 0 < (old["agent"][name] - new["agent"][name]).abs().max() < 0.1
    for index, state in old["optimizer"]["state"].items():
        assert new["optimizer"]["state"][index]["step"] == state["step"] + 12
