"""Each script, as a user meets it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import (
    ALL,
    ROOT,
    ddpg,
    have_same_state,
    make_test_flags,
    parametrize_scripts,
    ppo,
    read_scalars,
    reinforce,
    train,
)

OWN_ENV = """
import gymnasium
gymnasium.register("me/Mine-v0", "gymnasium.envs.mujoco.half_cheetah_v4:HalfCheetahEnv")
"""
CRITIC = {"policy_loss", "entropy", "value_loss", "explained_variance"}
PPO = CRITIC | {"approx_kl", "ratio_std", "clipfrac"}
LOSSES = {
    "reinforce": {"policy_loss", "entropy"},
    "reinforce_baseline": CRITIC,
    "actor_critic": CRITIC,
    "npg": CRITIC | {"kl"},
    "trpo": CRITIC | {"kl", "ratio_std", "step_fraction"},
    "ppo": PPO,
    "ppo_no_tricks": PPO,
    "ddpg": {"qf1_loss", "qf1_values", "explained_variance", "actor_loss"},
}


@parametrize_scripts([reinforce, ppo, ddpg])
def test_a_lone_copy_trains_evaluates_and_resumes(script):
    Path("elsewhere").mkdir()
    copy = shutil.copy(ROOT / f"{script.__name__}.py", "elsewhere")
    Path("my_env.py").write_text(OWN_ENV)

    def run(*flags):
        result = subprocess.run([sys.executable, copy, *flags], capture_output=True, check=False)
        stdout, stderr = result.stdout.decode(), result.stderr.decode()
        assert result.returncode == 0, stderr
        assert stderr.count("\n") == 1 and stderr.count("\r") <= 3  # one bar, seldom redrawn, and no warnings
        assert re.search(r"step/s, return -?\d", stderr)
        return Path(re.fullmatch(r"Evaluation: \S+ \+- \S+ over 1 episodes\s+Run directory: (\S+)\s+", stdout)[1])

    first = run(*make_test_flags(script, env_id="my_env:me/Mine-v0", seed=7))
    assert first.parent == Path("runs") and first.name.startswith(f"my_env-me-Mine-v0__{script.__name__}__7__")
    second = run("--resume", str(first), "--total-timesteps", "400")
    assert second != first and script.load_checkpoint(second)["step"] >= 400
    assert {path.name for path in Path().iterdir()} <= {"elsewhere", "my_env.py", "runs", "__pycache__"}


@parametrize_scripts(ALL)
def test_the_run_directory_holds_the_agent_and_the_curves(script):
    agent = train(script, env_id="toy/Counter-v0", env_kwargs='{"length": 4, "reward": 25}', run_dir="a run")
    saved = torch.load("a run/checkpoint.pt", weights_only=True)
    assert (saved["format"], saved["script"], saved["step"]) == (1, script.__name__, 128)
    assert saved["args"] == vars(agent.args) == json.loads(Path("a run/settings.json").read_text())
    torch.testing.assert_close(saved["agent"], agent.state_dict(), rtol=0, atol=0)
    assert saved["optimizer"]["state"]
    assert have_same_state(script.load_agent("a run"), agent)

    scalars = read_scalars("a run")
    assert {tag.removeprefix("losses/") for tag in scalars if "losses/" in tag} == LOSSES[script.__name__]
    steps, returns = scalars["charts/episodic_return"]
    assert returns.tolist() == [100] * 32 and (steps[1:] > steps[:-1]).all() and steps[-1] == 128
    assert scalars["charts/episodic_length"][1].tolist() == [4] * 32
    assert scalars["eval/episodic_return"].tolist() == [[128], [100]]
    assert (scalars["charts/SPS"][1] > 0).all()


@parametrize_scripts(ALL)
def test_the_callback_gets_the_agent_and_the_step_after_each_update(script):
    calls = []
    agent = train(script, callback=lambda *arguments: calls.append(arguments), env_kwargs={"max_episode_steps": 8})
    steps = range(36, 129, 4) if script is ddpg else range(32, 129, 32)
    assert calls == [(agent, step) for step in steps]


@parametrize_scripts(ALL)
def test_help_explains_every_flag(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", "--help"])
    with pytest.raises(SystemExit) as stop:
        script.parse_args(script.Args())
    assert stop.value.code == 0 and "discount" in capsys.readouterr().out
    source = (ROOT / f"{script.__name__}.py").read_text()
    assert all(re.search(rf"^    {name}: .*  # \w", source, re.MULTILINE) for name in vars(script.Args()))
