"""Crashes, signals, full disks, NaN and resuming. Tests with real processes run on ppo.py and ddpg.py alone, since
test_script_consistency.py shows that the other scripts have the same infrastructure."""

import itertools
import json
import math
import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import helpers
import toy_envs  # noqa: F401  (for the child processes, which do not load conftest.py)
from helpers import (
    ALL,
    MONTE_CARLO,
    ddpg,
    have_same_state,
    make_test_args,
    make_test_flags,
    parametrize_scripts,
    ppo,
    read_scalars,
    reinforce,
    train,
    trpo,
)

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and resource limits")


def make_fast_clock():
    """With this as its time module, a script saves after every update."""
    return SimpleNamespace(monotonic=itertools.count(step=100).__next__)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def check_resume(script, **settings):
    saved = script.load_checkpoint("run")
    assert saved["step"] > 0 and all(tensor.isfinite().all() for tensor in saved["agent"].values())
    train(script, resume="run", run_dir="resumed", total_timesteps=saved["step"] + 64, **settings)
    assert script.load_checkpoint("resumed")["step"] >= saved["step"] + 64


@pytest.fixture
def start_process():
    """The processes fork from a server that has imported torch, which saves seconds each."""
    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["torch._dynamo", "torch.utils.tensorboard", "gymnasium", "mujoco", "pytest"])

    def start(target, script, *arguments):
        processes.append(context.Process(target=target, args=(script.__name__, *arguments)))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


def wait_for_file(name, process):
    while process.is_alive() and not Path(name).exists():
        time.sleep(0.01)


def train_forever(name, settings):
    script = getattr(helpers, name)
    sys.argv = [name, *make_test_flags(script, total_timesteps=10**7, run_dir="run", **settings)]
    script.train(script.parse_args(script.Args()))


def train_with_failure(name, failure):
    """Save after every update, and fail during the fifth save."""
    count, save = itertools.count(1), torch.save
    getattr(helpers, name).time = make_fast_clock()

    def save_with_failure(checkpoint, file):
        is_fifth = next(count) == 5
        if is_fifth and failure == "full disk":
            import resource

            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        save(checkpoint, file)
        if is_fifth and failure == "kill":
            file.truncate(3000)
            os.kill(os.getpid(), signal.SIGKILL)
        if is_fifth:
            Path("started").touch()

    torch.save = save_with_failure
    train_forever(name, dict(env_id="Hopper-v4", env_kwargs={"max_episode_steps": 2}, num_envs=8, num_threads=2))


@requires_posix
@parametrize_scripts([ppo, ddpg])
@pytest.mark.parametrize("failure", ["kill", "full disk"])
def test_a_failure_while_saving_leaves_the_last_checkpoint(script, failure, start_process):
    process = start_process(train_with_failure, script, failure)
    process.join(120)
    assert process.exitcode == (-signal.SIGKILL if failure == "kill" else 1)
    assert Path("run/checkpoint.tmp").stat().st_size == 3000
    check_resume(script, env_id="Hopper-v4")


@requires_posix
@parametrize_scripts([ppo, ddpg])
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_a_signal_stops_a_run_with_threads_and_it_resumes(script, signal_name, start_process):
    process = start_process(train_with_failure, script, None)
    wait_for_file("started", process)
    time.sleep(0.3)
    os.kill(process.pid, getattr(signal, signal_name))
    process.join(20)
    assert process.exitcode
    last_logged_step = read_scalars("run")["charts/episodic_return"][0].max()
    assert last_logged_step >= script.load_checkpoint("run")["step"] - 8  # episodes last 2 steps of 8 environments
    check_resume(script, env_id="Hopper-v4")


@requires_posix
@parametrize_scripts([reinforce, ppo, ddpg])
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_the_checkpoint_and_closes_every_environment(script, signal_name, start_process):
    process = start_process(train_forever, script, dict(env_id="toy/ExternalSimulator-v0"))
    wait_for_file("started", process)
    os.kill(process.pid, getattr(signal, signal_name))
    process.join(20)
    assert process.exitcode
    assert script.load_checkpoint("run")["step"] >= read_scalars("run")["charts/episodic_return"][0].max() >= 192
    pids = Path("pids.txt").read_text().split()
    assert len(pids) == 5
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


@requires_posix
@parametrize_scripts([ppo, ddpg])
def test_a_second_signal_ends_the_process_at_once(script, start_process):
    settings = dict(env_id="toy/ExternalSimulator-v0", env_kwargs={"close_seconds": 100})
    process = start_process(train_forever, script, settings)
    wait_for_file("started", process)
    process.terminate()
    wait_for_file("closing", process)
    time.sleep(0.1)
    os.kill(process.pid, signal.SIGINT)
    for pid in Path("pids.txt").read_text().split():
        os.kill(int(pid), signal.SIGKILL)
    process.join(20)
    assert process.exitcode == 130 and script.load_checkpoint("run")["step"] >= 192


@parametrize_scripts(ALL)
def test_an_interrupt_in_python_raises_after_saving_and_the_next_run_is_unaffected(script):
    def interrupt(agent, global_step):
        agents.append(agent)
        signal.raise_signal(signal.SIGINT)

    agents, handlers = [], [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        train(script, callback=interrupt, run_dir="run")
    assert have_same_state(script.load_agent("run"), *agents)
    assert [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)] == handlers
    check_resume(script)


@parametrize_scripts([ppo, ddpg])
def test_train_runs_outside_the_main_thread(script):
    with ThreadPoolExecutor() as pool:
        assert have_same_state(pool.submit(train, script).result(), train(script))


@parametrize_scripts([ppo, ddpg])
def test_the_whole_checkpoint_is_synced_before_it_replaces_the_previous_one(script, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda file: events.append(("fsync", script.load_checkpoint(file.name)["step"])))
    monkeypatch.setattr(os, "replace", lambda *paths: events.append("replace") or replace(*paths))
    train(script)
    assert events[:4] == [("fsync", 0), "replace", ("fsync", 128), "replace"]


def measure_memory(name):
    import resource

    peaks = []
    for steps in (640, 6400):  # were its observations kept, the long run would need 90 MB more
        settings = dict(env_id="toy/Counter-v0", env_kwargs={"size": 2000, "max_episode_steps": 4}, update_epochs=1)
        settings |= dict(num_envs=16, num_steps=4, buffer_size=200, update_every=64, total_timesteps=steps)
        train(getattr(helpers, name), **settings)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    Path("peaks.json").write_text(json.dumps(peaks))


@requires_posix
@parametrize_scripts(ALL)
def test_peak_memory_does_not_grow_with_the_run(script, start_process):
    start_process(measure_memory, script).join(200)
    short, long = json.loads(Path("peaks.json").read_text())
    assert long < 1.05 * short


@parametrize_scripts(ALL)
@pytest.mark.parametrize("fault", ["nan obs", "inf obs", "nan start", "nan reward", "inf reward"])
def test_nan_from_the_environment_stops_the_run(script, fault, monkeypatch):
    monkeypatch.setattr(script, "time", make_fast_clock())
    step = 24 if script in MONTE_CARLO and "obs" in fault else 25  # they never use an episode's final observation
    with pytest.raises(FloatingPointError, match="the environment returned"):
        train(script, env_id="toy/Counter-v0", env_kwargs={"length": 5, "fault": fault, "at": step}, run_dir="run")
    check_resume(script, env_id="toy/Counter-v0")


@parametrize_scripts(ALL)
@pytest.mark.parametrize("fault", ["nan obs", "nan reward"])
def test_nan_during_evaluation_is_reported_after_the_agent_is_saved(script, fault):
    env_kwargs = {"length": 4, "fault": fault, "at": 50}  # training takes 32 steps in each environment
    with pytest.raises(FloatingPointError, match="the environment returned"):
        train(script, env_id="toy/Counter-v0", env_kwargs=env_kwargs, eval_episodes=20, run_dir="run")
    assert script.load_checkpoint("run")["step"] == 128


@parametrize_scripts(ALL)
def test_a_diverging_mujoco_simulation_stops_the_run(script):
    with pytest.raises(FloatingPointError, match="MuJoCo simulation diverged"):
        train(script, env_id="toy/UnstableCheetah-v0", run_dir="run")
    assert script.load_checkpoint("run")["step"] == 0 and os.listdir() == ["run"]


@parametrize_scripts(ALL)
@pytest.mark.parametrize("location", ["loss", "weights"])
def test_nan_from_an_update_stops_the_run_and_the_last_good_checkpoint_stays(script, location, monkeypatch):
    name = "update_critic" if script is ddpg else "update_agent"
    count, update, steps = itertools.count(1), getattr(script, name), []

    def update_with_nan(agent, *arguments):
        losses = update(agent, *arguments)
        if next(count) == 3:
            (next(iter(losses.values())) if location == "loss" else next(agent.parameters())).data.fill_(math.nan)
        return losses

    monkeypatch.setattr(script, "time", make_fast_clock())
    monkeypatch.setattr(script, name, update_with_nan)
    with pytest.raises(FloatingPointError, match=location):
        train(script, run_dir="run", callback=lambda _, global_step: steps.append(global_step))
    assert script.load_checkpoint("run")["step"] == steps[-1]
    check_resume(script)


@parametrize_scripts(ALL)
def test_checkpoints_are_at_most_30_seconds_apart(script, monkeypatch):
    clock, times, save = [0.0], [], torch.save
    monkeypatch.setattr(script, "time", SimpleNamespace(monotonic=lambda: clock[-1]))
    monkeypatch.setattr(torch, "save", lambda *arguments: times.append(clock[-1]) or save(*arguments))
    train(script, callback=lambda *_: clock.append(clock[-1] + 7), total_timesteps=500)
    assert times[0] == 0 and times[-1] == clock[-1] and 15 < max(np.diff(times)) <= 30


@parametrize_scripts(ALL)
@pytest.mark.parametrize("interface", ["command line", "python"])
def test_resume_takes_the_saved_settings_except_for_explicit_ones(script, interface, monkeypatch):
    train(script, gamma=0.9, learning_rate=0.01, seed=7, run_dir="first")
    files, first = read_files("first"), script.load_checkpoint("first")
    changes = dict(resume="first/checkpoint.pt", total_timesteps=320, learning_rate=1e-12, seed=1)  # 1 is the default
    monkeypatch.setattr(sys, "argv", ["script", *(f"--{name}={value}" for name, value in changes.items())])
    script.train(script.Args(**changes) if interface == "python" else script.parse_args(script.Args()))
    (run_dir,) = Path("runs").iterdir()
    second = script.load_checkpoint(run_dir)
    assert read_files("first") == files
    assert second["args"] == first["args"] | changes | {"run_dir": None}
    assert second["optimizer"]["param_groups"][0]["lr"] <= 1e-12
    assert first["step"] < read_scalars(run_dir)["charts/episodic_return"][0].min() < second["step"] == 320
    assert second["agent"].get("obs_stats.count", 320) == 320


def test_an_attribute_that_is_set_after_construction_overrides_the_saved_setting():
    train(ppo, gamma=0.9, run_dir="first")
    args = ppo.Args()
    args.resume, args.total_timesteps = "first", 160
    resumed = ppo.train(args).args
    assert (resumed.gamma, resumed.total_timesteps) == (0.9, 160) and args.gamma == ppo.Args.gamma


@pytest.mark.parametrize(
    ("script", "name", "value"),
    [(script, "hidden_size", 9) for script in ALL]
    + [
        (script, name, False)
        for script in (trpo, ppo)
        for name in ("norm_obs", "clip_obs", "norm_reward", "tanh", "squash_actions", "layer_norm_critic")
    ],
)
def test_a_setting_that_changes_what_the_weights_mean_is_refused_by_name(script, name, value):
    train(script, run_dir="first")
    with pytest.raises(SystemExit, match=f"{name} must stay .* got {value}"):
        script.train(script.Args(resume="first", total_timesteps=999, **{name: value}))
    assert os.listdir() == ["first"]


@parametrize_scripts(ALL)
def test_resume_restores_the_agent_and_the_optimizers_moments(script):
    train(script, env_id="toy/Counter-v0", run_dir="first")
    settings = dict(env_kwargs={"fault": "error", "at": 1}, total_timesteps=999, seed=5)
    with pytest.raises(ZeroDivisionError):  # at the first step, which leaves the state that the run began with
        train(script, env_id="toy/Counter-v0", resume="first", run_dir="second", **settings)
    first, second = script.load_checkpoint("first"), script.load_checkpoint("second")
    assert first["step"] == second["step"] and first["optimizer"]["state"]
    torch.testing.assert_close(first["agent"], second["agent"], rtol=0, atol=0)
    torch.testing.assert_close(first["optimizer"]["state"], second["optimizer"]["state"], rtol=0, atol=0)


def test_ddpg_trains_when_resumed_with_fewer_steps_left_than_learning_starts():
    first = train(ddpg, learning_starts=100, run_dir="first")
    second = ddpg.train(ddpg.Args(resume="first", total_timesteps=128 + 60))
    assert not have_same_state(first.actor, second.actor)


@parametrize_scripts(ALL)
def test_args_may_hold_numpy_numbers_paths_and_a_dict(script):
    expected = train(script, learning_rate=0.5, env_kwargs={"max_episode_steps": 10, "g": 9.5})
    args = make_test_args(script, seed=np.int64(1), learning_rate=np.float32(0.5), num_envs=np.int32(4))
    args.gamma, args.run_dir, args.device = np.float64(args.gamma), Path("run"), torch.device("cpu")
    args.env_kwargs = {"max_episode_steps": np.int64(10), "g": np.float32(9.5)}
    assert have_same_state(script.train(args), expected) and have_same_state(script.load_agent(Path("run")), expected)
    assert script.train(script.Args(resume=Path("run"), total_timesteps=np.int64(200))).args.learning_rate == 0.5


@parametrize_scripts(ALL)
@pytest.mark.parametrize("kept_file", [None, "settings.json", "checkpoint.pt"])
def test_a_directory_that_holds_a_run_or_part_of_one_is_left_alone(script, kept_file):
    Path("run").mkdir()  # an empty directory is accepted
    train(script, run_dir="run")
    for path in Path("run").iterdir():
        if kept_file not in (None, path.name):
            path.unlink()
    files = read_files("run")
    with pytest.raises((SystemExit, FileExistsError), match="run"):
        train(script, run_dir="run", seed=2)
    assert read_files("run") == files


@parametrize_scripts(ALL)
def test_runs_that_start_in_the_same_second_get_a_directory_each(script, monkeypatch):
    times = (datetime(2030, 1, 1, microsecond=n) for n in itertools.count())
    monkeypatch.setattr(script, "datetime", SimpleNamespace(now=times.__next__))
    assert have_same_state(train(script), train(script))
    assert len(list(Path("runs").iterdir())) == 2
