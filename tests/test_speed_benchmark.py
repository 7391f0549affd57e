"""The speed benchmark is fair and its arithmetic is right. No speed is asserted."""

from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

import speed
from helpers import ROOT
from speed_lib.cases import BenchmarkCase, make_equal_settings
from speed_lib.overheads import measure_library
from speed_lib.tables import compute_ratio


def measure_work(case):
    """Between two updates: environment steps, and the weights that an optimiser has updated, counted at each step."""
    weight_counts, snapshots = [], []

    def count_weights(optimizer, *_):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        weight_counts.extend(p.numel() for p in parameters if p.grad is not None and p.dim() == 2)

    def on_update(global_step):
        if global_step > case.settings.get("learning_starts", 0):
            snapshots.append((global_step, sum(weight_counts)))
        if len(snapshots) == 2:
            raise SystemExit

    with register_optimizer_step_pre_hook(count_weights), pytest.raises(SystemExit):
        case.train(on_update)
    return [after - before for before, after in zip(*snapshots, strict=True)]


@pytest.mark.parametrize("script", ["ppo", "trpo", "actor_critic", "ddpg"])
def test_the_peer_does_the_same_work(script):
    pytest.importorskip("sb3_contrib" if script == "trpo" else "stable_baselines3")
    settings = make_equal_settings(script, num_envs=16) | {"hidden_size": 8}
    settings |= {"learning_starts": 64} if script == "ddpg" else {"num_steps": 8}
    ours, peer = (measure_work(BenchmarkCase(library, script, "Pendulum-v1", settings)) for library in ("ours", "sb3"))
    assert ours == peer and min(ours) > 0


def test_the_ratio_is_a_median_over_rounds_against_the_faster_peer():
    rounds = [dict(ours=10, sb3=1, sbx=5), dict(ours=30, sb3=1, sbx=10), dict(ours=90, sb3=1, sbx=10)]
    assert compute_ratio({"rounds": rounds}) == 3


def test_overheads_are_measured_through_the_public_interface():
    expected = {"start_seconds", "megabytes", "evaluation_steps_per_second", "resume_seconds"}
    assert measure_library("ours", "ppo").keys() == expected


def test_the_manual_has_the_tables_of_the_committed_measurements():
    speed.main(ROOT / "benchmarks/results/speed.jsonl", Path("tables.md"), only="^$")
    assert Path("tables.md").read_text() == (ROOT / "docs/speed-tables.md").read_text()
