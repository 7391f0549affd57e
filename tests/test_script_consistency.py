"""The scripts repeat each other on purpose, and must not drift apart."""

import ast
import difflib
import re
import sys
from collections import defaultdict

import pytest
import torch

from helpers import (
    ALL,
    NAMES,
    ROOT,
    flatten_parameters,
    have_same_state,
    parametrize_scripts,
    ppo,
    ppo_no_tricks,
    train,
    trpo,
)

TRICKS = "clip_vloss norm_reward ortho_init anneal_lr clip_reward norm_obs clip_obs tanh clip_grad".split()  # noqa: SIM905
EXTRAS = ["squash_actions", "layer_norm_critic", "recompute_advantages"]

# A definition has one text in all scripts that have it, except for those named here. These have one text in each
# group, and a script that is in no group has its own.
SWITCHED, FIXED = ["trpo", "ppo"], ["reinforce", "reinforce_baseline", "actor_critic", "npg"]
GROUPS = {
    "Args": [],
    "Rollout": [[*FIXED[2:], *SWITCHED]],
    "collect_rollouts": [[*FIXED[2:], *SWITCHED]],
    "preprocess_rollout": [FIXED[2:], SWITCHED],
    "compute_returns": [],
    "update_actor": [],
    "update_critic": [FIXED[1:]],
    "update_agent": [["npg", "trpo"]],
    "train": [],
    "build_mlp": [FIXED, SWITCHED],
    "Actor": [NAMES[:-1]],
    "Actor.__init__": [[*FIXED, "ppo_no_tricks"], SWITCHED],
    "Actor.forward": [NAMES[:-1]],
    "Actor.to_env_actions": [[*FIXED, "ppo_no_tricks"], SWITCHED],
    "Agent.__init__": [FIXED[1:], SWITCHED],
    "Agent.observe": [[*FIXED, "ddpg"], SWITCHED],
    "Agent.act": [NAMES[:-1]],
    "Agent.compute_fingerprint": [NAMES[:-1]],
    "make_optimizer": [[*FIXED[1:3], "ppo", "ppo_no_tricks"]],
    "Logger.log_update": [NAMES[:-1]],
    "initialize": [NAMES[2:-1]],
}


def read_definitions():
    """name -> script -> text, with comments. A class stands for its text up to its first method."""
    texts = defaultdict(dict)
    for script in NAMES:
        source = (ROOT / f"{script}.py").read_text()
        lines = source.splitlines(keepends=True)

        def get_start(node):
            return min(part.lineno for part in [node, *node.decorator_list]) - 1

        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                methods = [part for part in node.body if isinstance(part, ast.FunctionDef)]
                end = get_start(methods[0]) if methods else node.end_lineno
                texts[node.name][script] = lines[get_start(node) : end]
                for method in methods:
                    texts[f"{node.name}.{method.name}"][script] = lines[get_start(method) : method.end_lineno]
    return texts


SHARED = {name: texts for name, texts in read_definitions().items() if len(texts) > 1}


@pytest.mark.parametrize("name", sorted(SHARED.keys() | GROUPS.keys()))
def test_shared_parts_have_the_same_text(name):
    texts = SHARED[name]
    for first, *others in GROUPS.get(name, [texts]):
        for other in others:
            if diff := "".join(difflib.unified_diff(texts[first], texts[other], f"{first}.py", f"{other}.py")):
                pytest.fail(f"{name} has drifted:\n{diff}", pytrace=False)


@pytest.mark.parametrize("name", NAMES)
def test_the_sections_are_in_order_and_the_algorithm_ends_with_train_within_its_budget(name):
    source = (ROOT / f"{name}.py").read_text()
    assert re.findall(r"^# ---- (\w+) ----$", source, re.MULTILINE) == ["Algorithm", "Networks", "Infrastructure"]
    algorithm = source.split("# ---- Networks")[0].rstrip()
    assert ast.parse(algorithm).body[-1].name == "train"
    assert len(algorithm.splitlines()) <= {"reinforce": 130, "ppo": 210}.get(name, 260)


@parametrize_scripts(ALL)
def test_imports_only_the_declared_libraries(script):
    allowed = sys.stdlib_module_names | {"numpy", "torch", "gymnasium", "tyro", "tensorboard", "tqdm", "mujoco"}
    for node in ast.walk(ast.parse((ROOT / f"{script.__name__}.py").read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert getattr(node, "module", node.names[0].name).split(".")[0] in allowed


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v4"])
def test_ppo_with_every_switch_off_is_ppo_no_tricks(env_id):
    switches = [name for name, value in vars(ppo.Args()).items() if isinstance(value, bool)]
    assert switches == TRICKS + EXTRAS
    settings = dict(env_id=env_id, learning_rate=0.02, critic_learning_rate=6e-4, ent_coef=0.01, total_timesteps=256)
    plain = train(ppo_no_tricks, **settings)
    switched_off = train(ppo, **settings, **dict.fromkeys(switches, False))
    assert torch.equal(flatten_parameters(plain), flatten_parameters(switched_off))


@parametrize_scripts([trpo, ppo])
@pytest.mark.parametrize("switch", TRICKS + EXTRAS[:2])
def test_each_switch_alone_changes_the_result(script, switch):
    check_switch(script, switch)


def test_recomputing_advantages_changes_the_result():
    check_switch(ppo, "recompute_advantages")


def check_switch(script, switch):
    # One late observation or reward is far beyond 10 deviations, and values move further than clip_coef.
    fault = {"fault": "large obs", "at": 149} if switch == "clip_obs" else {"fault": "large reward", "at": 150}
    env_kwargs = {"length": 30} | fault
    settings = dict(env_id="toy/Counter-v0", env_kwargs=env_kwargs, num_envs=1, num_steps=32, total_timesteps=160)
    if switch == "squash_actions":  # the counter ignores actions
        settings = {}
    settings |= dict(clip_coef=1e-3)
    for others in (True, False):
        base = settings | dict.fromkeys(TRICKS + EXTRAS, others)
        on, off = (train(script, **base | {switch: state}) for state in (True, False))
        assert not have_same_state(on.actor, off.actor)


@parametrize_scripts([trpo, ppo])
def test_each_trick_is_marked_once_in_the_code(script):
    source = (ROOT / f"{script.__name__}.py").read_text()
    for number, switch in enumerate(TRICKS, start=1):
        (line,) = [line for line in source.splitlines() if f"# Trick {number}:" in line]
        assert f"args.{switch}" in line
