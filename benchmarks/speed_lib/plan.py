"""The measurements of the speed benchmark."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from speed_lib import overheads
from speed_lib.cases import EQUAL_SETTINGS, PEER_NAMES, SBX_SCRIPTS, BenchmarkCase, make_equal_settings
from speed_lib.throughput import measure_simulator_limit, measure_throughput

SCRIPTS = ["ppo", "trpo", "actor_critic", "ddpg", "reinforce", "reinforce_baseline", "npg", "ppo_no_tricks"]
ENV_IDS = ["Pendulum-v1", "Walker2d-v4", "Humanoid-v4"]
HELD_OUT_ENV_IDS = ["Swimmer-v5", "InvertedDoublePendulum-v5"]

PEER_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": {"hidden_size": 64, "num_steps": 2048, "update_epochs": 10, "num_minibatches": 32},
    "trpo": {"hidden_size": 64, "num_steps": 2048, "update_epochs": 10, "num_minibatches": 16}
    | {"cg_steps": 15, "fisher_fraction": 1.0, "damping": 0.1, "target_kl": 0.01},
    "actor_critic": {"hidden_size": 64, "num_steps": 5},
    "ddpg": {"hidden_size": 256, "batch_size": 256, "update_every": 1, "policy_frequency": 1}
    | {"n_step": 1, "learning_starts": 100},
}


def add_peer_cases(ours: BenchmarkCase) -> list[BenchmarkCase]:
    if ours.script not in PEER_NAMES:
        return [ours]
    core_count = os.process_cpu_count() or 1
    sb3 = replace(ours, library="sb3")
    peers = [sb3, replace(sb3, torch_threads=core_count)]
    peers += [replace(ours, library="sbx")] if ours.script in SBX_SCRIPTS else []
    # A process for each environment is faster only when a step costs far more than a message.
    if ours.settings.get("num_envs") == 16 and ours.env_id == "Humanoid-v4":
        peers += [replace(peer, use_subprocesses=True) for peer in peers if peer.torch_threads == 1]
    if ours.settings:  # at equal settings, we get our best thread count too
        peers.append(replace(ours, torch_threads=core_count))
    return [ours, *peers]


def generate_throughput_cells() -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    """Script, environment, cell name and settings."""
    for script in SBX_SCRIPTS:
        yield script, "Walker2d-v4", "defaults", {}
    for script in SCRIPTS:
        for env_id in ENV_IDS:
            for num_envs in (1, 16, 256):
                yield script, env_id, f"ours, {num_envs}", make_equal_settings(script, num_envs)
            if script in PEER_NAMES:
                yield script, env_id, "peer's, 1", EQUAL_SETTINGS[script] | PEER_DEFAULTS[script] | {"num_envs": 1}
    for script in PEER_NAMES:
        for env_id in HELD_OUT_ENV_IDS:
            yield script, env_id, "held out", make_equal_settings(script, None)


def plan_measurements() -> dict[tuple[str, str, str], Callable[[], dict[str, Any]]]:
    """By script, environment and cell name, in the order of the tables."""
    plan: dict[tuple[str, str, str], Callable[[], dict[str, Any]]] = {}
    for script, env_id, cell, settings in generate_throughput_cells():
        cases = add_peer_cases(BenchmarkCase("ours", script, env_id, settings))
        plan[script, env_id, cell] = partial(measure_throughput, cases)
    for env_id in ENV_IDS:
        plan["simulator", env_id, "limit"] = partial(measure_simulator_limit, env_id)
    for script in SCRIPTS:
        plan[script, overheads.ENV_ID, "overheads"] = partial(overheads.measure_overheads, script)
    return plan
