"""Bad input stops a script at once, names the cause, and leaves no run directory."""

import math
import re
import sys
from pathlib import Path

import pytest

from helpers import (
    ALL,
    BOOTSTRAPPING,
    ddpg,
    make_test_flags,
    parametrize_scripts,
    ppo,
    ppo_no_tricks,
    reinforce_baseline,
    train,
)


@pytest.fixture
def get_error(monkeypatch, capsys):
    """Run the command line, and return its error message. Only SystemExit prints no traceback."""

    def run(script, raises=SystemExit, **settings):
        monkeypatch.setattr(sys, "argv", ["script", *make_test_flags(script, **settings)])
        with pytest.raises(raises) as stop:
            script.train(script.parse_args(script.Args()))
        assert getattr(stop.value, "code", 1) and not Path("runs").exists()
        return str(stop.value) + capsys.readouterr().err

    return run


@parametrize_scripts(ALL)
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(env_id="Walker2D-v4"), "Did you mean: `Walker2d`"),
        (dict(env_id="Mine-v0"), "module:Id"),
        (dict(env_id="toy/Spaces-v0", env_kwargs={"observations": "sequence"}), "observation_space must flatten"),
        (dict(env_id="toy/Spaces-v0", env_kwargs={"observations": "custom"}), "got Dict('mission'"),
        (dict(env_id="toy/Spaces-v0", env_kwargs={"actions": "multi"}), "got MultiDiscrete"),
        (dict(env_id="toy/Spaces-v0", env_kwargs='{"actions": "integers"}'), "Box of floats"),
        (dict(num_envs=0), "num_envs must be positive and finite, got 0"),
        (dict(total_timesteps=0), "total_timesteps must be positive and finite, got 0"),
        (dict(total_timesteps="1e6"), "1e6"),
        (dict(gamma=1.01), "gamma must be finite and in [0, 1], got 1.01"),
        (dict(gamma="nan"), "gamma must be finite and in [0, 1], got nan"),
        (dict(learning_rate=0), "learning_rate must be positive and finite, got 0"),
    ],
)
def test_short_messages(script, settings, cause, get_error):
    assert cause in get_error(script, **settings)


@parametrize_scripts(ALL)
def test_every_number_is_checked(script):
    for name, default in vars(script.Args()).items():
        if type(default) in (int, float) and name != "seed":
            for value in (-1, math.nan, math.inf):
                with pytest.raises(SystemExit, match=f"{name} must .* got {value}"):
                    train(script, **{name: value})


@parametrize_scripts(BOOTSTRAPPING)
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(num_minibatches=33), "num_minibatches"),
        (dict(num_envs=1, num_steps=1, num_minibatches=1), "num_steps"),  # a lone advantage normalizes to zero
        (dict(gae_lambda=1.5), "gae_lambda"),
    ],
)
def test_impossible_batches(script, settings, cause, get_error):
    assert cause in get_error(script, **settings)


def test_a_minimum_batch_smaller_than_the_number_of_minibatches(get_error):
    assert "min_batch_size" in get_error(reinforce_baseline, num_minibatches=3)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(env_id="CartPole-v1"), "bounded Box"),
        (dict(env_id="toy/Spaces-v0", env_kwargs='{"actions": "unbounded"}'), "bounded Box"),
        (dict(env_id="toy/Spaces-v0", env_kwargs={"actions": "finfo"}), "bounded Box"),
        (dict(learning_starts=128), "learning_starts"),
        (dict(buffer_size=8), "buffer_size"),
        (dict(tau=2), "tau"),
        (dict(raises=RuntimeError, buffer_size=10**16, total_timesteps=10**16), "memory"),
    ],
)
def test_what_ddpg_cannot_do(settings, cause, get_error):
    assert cause in get_error(ddpg, **settings)


@parametrize_scripts(ALL)
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(env_id="Walker2d-v2"), "v2"),
        (dict(env_kwargs="{g: 9}"), "double quotes"),
        (dict(env_kwargs='{"gravy": 9}'), "gravy"),
        (dict(resume="missing"), r"checkpoint\.pt"),
        (dict(resume="damaged"), "zip archive"),
        (dict(device="cuda:99"), "CUDA|NVIDIA driver"),  # the wording depends on the build of torch
    ],
)
def test_a_library_names_the_cause(script, settings, cause, get_error):
    Path("damaged").mkdir()
    Path("damaged/checkpoint.pt").write_bytes(b"PK\x03\x04 and no more")
    assert re.search(cause, get_error(script, raises=Exception, **settings), re.IGNORECASE)


@parametrize_scripts(ALL)
def test_resuming_a_finished_run_or_another_scripts(script, get_error):
    train(script, run_dir="own")
    assert "total_timesteps must exceed the checkpoint's" in get_error(script, resume="own")
    other = ppo_no_tricks if script is ppo else ppo
    train(other, run_dir="other")
    assert f"a run of {other.__name__}.py" in get_error(script, resume="other", total_timesteps=999)


@parametrize_scripts(ALL)
def test_an_error_in_the_environment_keeps_its_traceback(script):
    with pytest.raises(ZeroDivisionError) as error:
        train(script, env_id="toy/Counter-v0", env_kwargs='{"fault": "error", "at": 3}')
    assert error.traceback[-1].path.name == "toy_envs.py"
