"""The sweep, from its flags to its report. Most tests run stand_in_script.py."""

import json
import os
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import pack
import report
import sweep
from common_lib.provenance import compute_digest, get_versions
from common_lib.records import load_records
from helpers import ROOT, read_scalars
from report_lib.cells import format_score_table, get_variant_label, group_into_cells
from report_lib.plots import plot_curves
from sweep_lib import job as job_module
from sweep_lib.job import Job
from sweep_lib.scoring import START_TIME_FILENAME, summarize_run
from sweep_lib.slurm import SlurmBackend

RESULTS = Path("results")


@pytest.fixture
def grid():
    shutil.copy(ROOT / "tests/stand_in_script.py", "mine.py")
    Path("local_module.py").write_text("SCALE = 1")
    Path("broken_seed.txt").write_text("")
    return sweep.Sweep(scripts=(Path("mine.py"),), env_ids=("Task-v0",), seeds=(1, 2))


@pytest.fixture
def screen(grid):
    factors = ("bonus=0,100", "tanh", "defaults vs width=2 depth=3")
    return sweep.Sweep(grid.scripts, ("A-v0", "B-v0"), factors=factors, runs=12)


def run_sweep(settings):
    """Return the seeds that ran."""
    Path("calls.txt").write_text("")
    sweep.main(settings)
    return sorted(map(int, Path("calls.txt").read_text().split()))


def load_cells():
    return group_into_cells(load_records(RESULTS), get_variant_label)


def format_results():
    return format_score_table(load_cells())


def test_only_runs_with_the_same_settings_and_code_are_skipped(grid):
    assert run_sweep(grid) == [1, 2]
    assert "**147** [98, 196], n=2, worst 98 (seed 1)" in format_results()  # the last 5% are steps 96 to 100
    pack.main((RESULTS,))
    Path("mine.py").write_text(Path("mine.py").read_text() + "# a comment changes nothing")
    assert run_sweep(replace(grid, seeds=(1, 2, 3))) == [3]
    assert run_sweep(replace(grid, seeds=(1,), variants=("", "width=9"))) == [1]
    Path("local_module.py").write_text("SCALE = 10")
    assert run_sweep(replace(grid, seeds=(1,))) == [1]
    table = format_results()
    assert table.count("`mine.py (code ") == 2 and "**980**, n=1" in table and "**196** [" in table


def test_a_result_file_of_the_released_sweep_counts_as_done(grid, capsys):
    Path("mine.py").write_text("raise SystemExit(1)  # must not run")
    command = "python mine.py --env-id=Task-v0 --seed=1"
    code = compute_digest((["raise SystemExit(1)"], get_versions()))
    record = dict(script="mine.py", env_id="Task-v0", flags="", seed=1, command=command, code=code, score=7.0)
    RESULTS.mkdir()
    path = RESULTS / f"mine__Task-v0__1__{compute_digest((command, code))}.json"
    path.write_text(json.dumps(record | {"evaluation": None}, indent=0))
    sweep.main(replace(grid, seeds=(1,)))
    assert "0 of 1 runs to do" in capsys.readouterr().out
    assert "**7.00**, n=1" in format_results()


def test_a_failed_run_stops_no_other_shows_in_the_table_and_is_retried(grid):
    Path("broken_seed.txt").write_text("1")
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        sweep.main(replace(grid, workers=1))
    assert "**196**, n=1, **1 failed**" in format_results()
    assert "--seed=1`: exit code 1: it broke" in format_results()
    Path("broken_seed.txt").write_text("")
    assert run_sweep(grid) == [1]
    assert "ailed" not in format_results()


def test_an_interrupted_sweep_shows_what_is_missing(grid, monkeypatch):
    monkeypatch.setattr(Job, "run", lambda *_: pytest.exit("killed"))
    with pytest.raises(pytest.exit.Exception):
        sweep.main(grid)
    assert "**2 failed**" in format_results() and format_results().count("did not finish") == 2


def test_without_git_no_commit_is_recorded(grid, monkeypatch):
    monkeypatch.setenv("PATH", "")
    sweep.main(replace(grid, seeds=(1,)))
    (record,) = load_records(RESULTS)
    assert (record["commit"], record["score"]) == (None, 98)


def test_run_directories_and_results_have_ordinary_modes(grid):
    sweep.main(replace(grid, seeds=(1,)))
    (run_dir,) = Path("runs").iterdir()
    (result,) = RESULTS.iterdir()
    assert stat.S_IMODE(run_dir.stat().st_mode) == stat.S_IMODE(RESULTS.stat().st_mode)
    assert stat.S_IMODE(result.stat().st_mode) == stat.S_IMODE(Path("calls.txt").stat().st_mode)


def test_a_screen_shows_failures_resumes_and_finds_the_factor_that_matters(screen):
    Path("broken_seed.txt").write_text("5")
    with pytest.raises(SystemExit, match="1 of 12 runs failed"):
        sweep.main(screen)
    report.main((RESULTS,))
    text = Path("report/effects.md").read_text()
    assert "11 of 12 runs finished" in text and "failed runs by level" in text and "exit code 1: it broke" in text

    Path("broken_seed.txt").write_text("")
    assert run_sweep(screen) == [5]
    report.main((RESULTS,))
    text = Path("report/effects.md").read_text()
    # Scores of 0 and 100, three of each, have a standard deviation of 54.8.
    assert "12 of 12 runs finished" in text and "| `bonus=0 -> 100` | **+1.83 [" in text
    assert "| `no-tanh -> tanh` |" in text and "| `defaults -> width=2 depth=3` |" in text
    assert {path.name for path in Path("report").iterdir()} == {"effects.md", "effects.png"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"runs": 8}, "multiple of 4 and at least 12 for 3 factors on 2 environments, got 8"),
        ({"runs": 14}, "multiple of 4"),
        ({"factors": ("bonsu=0,1",)}, "mine.py has no flag --bonsu; the closest is --bonus"),
        ({"factors": ("bonus",)}, "no flag --no-bonus"),
        ({"flags": "widht=1"}, "no flag --widht"),
        ({"factors": ("tanh", "no-tanh")}, "--tanh is set by both the factor 'tanh' and the factor 'no-tanh'"),
        ({"flags": "depth=1"}, "--depth is set by both --flags and"),
        ({"factors": ("seed=1,2",)}, "--seed is set by both the sweep and"),
        ({"factors": ("bonus=1,2,3",)}, "must have the form"),
        ({"factors": ("bonus=1,1",)}, "are equal"),
        ({"seeds": (1,)}, "cannot be combined with --seeds"),
        ({"factors": ()}, "require --factors"),
        ({"scripts": (Path("absent.py"),)}, "absent.py does not exist"),
        ({"workers": 0}, "--workers must be at least 1"),
        ({"slurm_parameters": ("mem=1G",)}, "requires --slurm"),
    ],
)
def test_bad_input_is_refused_before_any_run(screen, changes, message):
    with pytest.raises(SystemExit, match=message):
        sweep.main(replace(screen, **changes))
    assert not RESULTS.exists() and not Path("runs").exists()


def write_run_directory(run_dir, episodes, start_time=0, checkpoint_step=None):
    """`episodes` maps a step to a return. Each step takes one second."""
    with SummaryWriter(run_dir) as writer:
        for step, value in episodes.items():
            writer.add_scalar("charts/episodic_return", value, step, walltime=start_time + 1 + step - min(episodes))
    (run_dir / "settings.json").write_text(json.dumps({"total_timesteps": 100, "num_envs": 2}))
    (run_dir / START_TIME_FILENAME).write_text(str(start_time))
    if checkpoint_step is not None:
        torch.save({"step": checkpoint_step}, run_dir / "checkpoint.pt")
    return run_dir


def test_without_a_late_episode_the_score_is_from_each_environments_last_one():
    run_dir = write_run_directory(Path("run"), {39: 1, 40: 2, 79: 10, 80: 20})
    assert summarize_run([run_dir])["score"] == 15
    with pytest.raises(RuntimeError, match="no episode ended"):
        summarize_run([write_run_directory(Path("empty"), {})])


def test_a_resumed_curve_omits_repeated_steps_and_time_in_the_queue():
    first = write_run_directory(Path("first"), {1: 1, 50: 2, 70: -1}, checkpoint_step=50)
    second = write_run_directory(Path("second"), {51: 3, 100: 4}, start_time=9000)
    summary = summarize_run([first, second])
    assert summary["steps"] == summary["seconds"] == [1, 50, 51, 100]
    assert summary["returns"] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("checkpoint_step", "expected_dirs", "expected_resumes"),
    [(50, ["run", "run__attempt2"], [True]), (None, ["run__attempt2"], [False]), (100, ["run"], [])],
)
def test_a_requeued_job_resumes_only_an_unfinished_checkpoint(
    checkpoint_step, expected_dirs, expected_resumes, monkeypatch
):
    resumes = []
    monkeypatch.setattr(job_module, "get_supported_flags", lambda _: {"resume"})
    monkeypatch.setattr(job_module, "run_script", lambda command, _: resumes.append("--resume=run" in command))
    run_dir = write_run_directory(Path("run"), {1: 1}, checkpoint_step=checkpoint_step)
    assert Job(Path("mine.py"), "Task-v0", 1, (), RESULTS).train(run_dir) == list(map(Path, expected_dirs))
    assert resumes == expected_resumes


@pytest.fixture
def mock_slurm(monkeypatch):
    """Slurm's commands as shell scripts. sbatch appends each batch script to submitted.txt."""
    commands = {
        "srun": "",
        "squeue": "",
        "scontrol": "echo 'MaxArraySize            = 2'",
        "sbatch": 'cat "$1" >> submitted.txt; echo "Submitted batch job $$"',
    }
    Path("bin").mkdir()
    for name, body in commands.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)


def test_slurm_arrays_respect_the_size_limit_and_take_submitits_parameters(grid, mock_slurm):
    parameters = ("mem=4G", "account=lab", "gpus-per-node=1", "setup=module load cuda")
    with pytest.raises(SystemExit, match="5 of 5 runs failed"):  # the mock runs nothing
        sweep.main(replace(grid, seeds=(1, 2, 3, 4, 5), slurm="main", slurm_minutes=7, slurm_parameters=parameters))
    submitted = Path("submitted.txt").read_text()
    assert submitted.count("--array=0-1") == submitted.count("--array") == 2  # the fifth job needs no array
    for line in ("--mem=4G", "--account=lab", "--gpus-per-node=1", "--time=7", "--partition=main", "module load cuda"):
        assert submitted.count(f"{line}\n") == 3
    with pytest.raises(SystemExit, match=r"Unavailable parameter\(s\): \['memory'\]"):
        SlurmBackend("main", 7, ("memory=4G",))


def test_the_peers_script_logs_raw_returns():
    pytest.importorskip("stable_baselines3")
    sweep.main(sweep.Sweep((ROOT / "benchmarks/sb3_ppo.py",), ("CartPole-v1",), (1,), flags="total-timesteps=2048"))
    (run_dir,) = Path("runs").iterdir()
    steps, returns = read_scalars(run_dir)["charts/episodic_return"]
    np.testing.assert_array_equal(returns.cumsum(), steps)  # CartPole pays 1 for each step


def test_a_copy_of_a_real_script_from_sweep_to_pictures():
    shutil.copy(ROOT / "ppo.py", "my ppo.py")
    sweep.main(sweep.Sweep((Path("my ppo.py"),), ("CartPole-v1",), (4,), ("no-tanh",), flags="total-timesteps=4096"))
    (result,) = load_records(RESULTS)
    (run_dir,) = Path("runs").iterdir()
    scalars = read_scalars(run_dir)
    steps, returns = scalars["charts/episodic_return"]
    assert result["command"] == "python 'my ppo.py' --env-id=CartPole-v1 --seed=4 --total-timesteps=4096 --no-tanh"
    assert result["score"] == pytest.approx(returns[steps > 0.95 * 4096].mean())
    assert result["evaluation"] == pytest.approx(scalars["eval/episodic_return"][1, -1])
    assert json.loads((run_dir / "settings.json").read_text())["num_threads"] == 1

    report.main((RESULTS,))
    assert {path.name for path in Path("report").iterdir()} == {"table.md", "steps.png", "seconds.png"}
    (line,) = plot_curves(load_cells(), "steps").axes[0].lines
    np.testing.assert_allclose(line.get_xydata()[-1], [result["steps"][-1], result["returns"][-1]])
