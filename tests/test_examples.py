from pathlib import Path
from types import SimpleNamespace

import imageio.v3 as imageio
import numpy as np
import pytest

from examples import watch
from helpers import ALL, ROOT, have_same_state, parametrize_scripts, ppo, read_scalars, run_example, train


@parametrize_scripts(ALL)
def test_watch_loads_evaluates_and_records_a_run_of_any_script(script, capsys):
    env_kwargs = '{"observations": "dict", "max_episode_steps": 6}'
    agent = train(script, env_id="toy/Spaces-v0", env_kwargs=env_kwargs, run_dir="run")
    loaded, env = watch.load(Path("run"))
    assert have_same_state(agent, loaded)
    capsys.readouterr()
    watch.main(Path("run"), episodes=2, greedy=True, gif=Path("agent.gif"))
    expected = np.mean([sum(watch.play(agent, env, seed, greedy=True)) for seed in (0, 1)])
    assert f"Evaluation: {expected:.1f}" in capsys.readouterr().out
    assert imageio.imread("agent.gif")[:, 0, 0, 0].tolist() == [10, 20, 30, 40, 50, 60]


def test_the_camera_follows_the_walker():
    env = ppo.make_env(ppo.Args(env_id="Walker2d-v4"))
    watch.follow_robot(env)
    assert env.unwrapped.mujoco_renderer.camera_id == env.unwrapped.model.camera("track").id


@pytest.mark.parametrize("gif", [None, Path("hopper.gif")])
def test_without_a_display_watch_says_what_to_do(gif, monkeypatch):
    train(ppo, env_id="Hopper-v4", run_dir="run")
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(watch.glfw, "init", lambda: 0)
    with pytest.raises(SystemExit, match="no display.*MUJOCO_GL=egl"):
        watch.main(Path("run"), episodes=0, gif=gif)


def test_the_custom_environment_is_learned_and_can_be_loaded_elsewhere():
    assert run_example(ROOT / "examples/custom_env.py", "--run-dir=run") > -60
    assert read_scalars("run")["charts/episodic_return"][1][:30].mean() < -150
    assert run_example(ROOT / "examples/watch.py", "run", "--no-show") > -60


def test_watch_stops_an_endless_episode_and_takes_a_time_limit(capsys):
    train(ppo, env_id="toy/Counter-v0", env_kwargs={}, eval_episodes=0, run_dir="run")
    _, env = watch.load(Path("run"))
    with pytest.raises(SystemExit, match="100000 steps: pass --max-episode-steps"):
        sum(watch.play(SimpleNamespace(act=lambda *_: 0), env, seed=0, greedy=True))
    watch.main(Path("run/checkpoint.pt"), show=False, max_episode_steps=7)
    assert "Evaluation: 7.0" in capsys.readouterr().out
