"""The study of the tricks: that its flags mean the published settings, and that its report adds up."""

import importlib
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import tyro

import tricks
from common_lib.records import write_jsonl
from helpers import ROOT
from sweep_lib.flags import get_setting_name, parse_flags
from tricks_lib import analysis, runs
from tricks_lib.settings import ABLATIONS, BASELINE_ROW, ENV_IDS, PUBLISHED, REPRODUCTION, STUDY, SWITCHES

RESULTS = Path("results")
CLIPS = {"clip_vloss", "clip_reward", "clip_obs", "clip_grad"}
NINE = CLIPS | {"norm_reward", "ortho_init", "anneal_lr", "norm_obs", "tanh"}
TRPO_PLUS = NINE - {"anneal_lr", "clip_vloss"}
SWITCHED_ON = {
    "PPO": (NINE - {"clip_grad"}, NINE - {"clip_grad", "clip_vloss"}, NINE - {"clip_grad"}),
    "PPO-M": ({"norm_obs", "tanh"},) * 3,
    "TRPO": ({"norm_obs", "tanh"},) * 3,
    "TRPO+": (TRPO_PLUS, TRPO_PLUS, NINE - {"anneal_lr", "ortho_init"}),
    "no tricks": (set(),) * 3,
}


@pytest.fixture(autouse=True)
def copy_scripts(tmp_path):
    for script in {settings.script for settings in STUDY.values()}:
        shutil.copy(ROOT / script, tmp_path)


def parse_cell(row, env_id):
    settings = STUDY[row, env_id]
    module = importlib.import_module(settings.script.stem)
    return module, tyro.cli(module.Args, args=[f"--env-id={env_id}", *settings.get_flags()])


def get_enabled_switches(args):
    return {name for name, value in vars(args).items() if value is True}


@pytest.mark.parametrize(("row", "env_id"), REPRODUCTION)
def test_each_cell_has_the_published_tricks_and_batches_and_no_extra(row, env_id):
    module, args = parse_cell(row, env_id)
    assert get_enabled_switches(args) == SWITCHED_ON[row][ENV_IDS.index(env_id)]
    assert (args.num_envs * args.num_steps, args.total_timesteps) == (2048, 488 * 2048)
    assert args.gae_lambda == (0.85 if (row, env_id) == ("TRPO+", "Humanoid-v4") else 0.95)
    assert args.initial_std * module.make_env(args).action_space.high == pytest.approx(1)


@pytest.mark.parametrize(("row", "env_id"), REPRODUCTION)
def test_no_hyperparameter_of_a_published_cell_is_left_to_a_default(row, env_id):
    module, args = parse_cell(row, env_id)
    explicit = {get_setting_name(flag).replace("-", "_") for flag in STUDY[row, env_id].get_flags()}
    implicit = {field.name for field in fields(module.Args) if type(field.default) in (bool, int, float)} - explicit
    if not getattr(args, "clip_grad", False):
        implicit.discard("max_grad_norm")
    assert implicit <= {"seed", "eval_episodes", "torch_threads", "num_threads"}


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_ablation_turns_off_one_switch(switch):
    baseline, ablated = (get_enabled_switches(parse_cell(row, "Hopper-v4")[1]) for row in (BASELINE_ROW, switch))
    assert baseline - ablated == {switch.removeprefix("no-").replace("-", "_")} and ablated < baseline


def write_results(get_outcome, code="same", filename="runs.jsonl"):
    records = []
    for (_, env_id), settings in STUDY.items():
        for seed in settings.seeds:
            flags = shlex.join(settings.get_flags())
            record = dict(format=2, script=str(settings.script), env_id=env_id, flags=flags, seed=seed, code=code)
            record |= dict(command=f"{settings.script} {flags}", versions={}, evaluation=None)
            records.append(record | get_outcome(record))
    (RESULTS / "tricks").mkdir(parents=True, exist_ok=True)
    write_jsonl(RESULTS / "tricks" / filename, records)


def test_the_report_subtracts_the_right_cells():
    def get_outcome(run):
        spread = 10 * (run["seed"] % 2) if run["seed"] < 30 else 0
        return {"score": 1000 + spread + 500 * ("--norm-reward" in run["flags"]) - 300 * ("--no-tanh" in run["flags"])}

    write_results(get_outcome)
    tricks.main(RESULTS, run=False)
    text = Path("report/tricks.md").read_text()
    assert "| PPO | **1505** [1501, 1509], n=8, worst 1500 (seed 2) |" in text
    assert "| PPO minus PPO-M | **+500** [+495, +505] |" in text
    assert "| TRPO+ minus TRPO, published | +259 | +423 | +444 |" in text
    assert "| tricks minus clipping, published | +613 | +272 | +44 |" in text  # 557 + 56, 371 - 99, 132 - 88
    assert "| tricks minus algorithm, published | +315 | +324 | +220 |" in text  # 557 - 242, 423 - 99, 444 - 224
    plot = analysis.plot_ablations(runs.load_cells(RESULTS)).axes[0]
    changes = {SWITCHES[int(line.get_ydata()[0])]: line.get_xdata()[0] for line in plot.lines[:-1]}
    assert changes == dict.fromkeys(SWITCHES, 0) | {"no-norm-reward": -500, "no-tanh": -300} and len(changes) == 12


@pytest.mark.parametrize(
    ("means", "expected"),
    [  # PPO, PPO-M, TRPO, TRPO+
        ((900, 500, 500, 900), 400),  # only the tricks matter
        ((900, 900, 500, 500), -400),  # only the algorithm does
        ((500, 900, 850, 800), 100),  # a loss from the tricks counts, and so does one from PPO
        ((600, 500, 300, 700), 200),
    ],
)
def test_tricks_minus_algorithm_takes_the_larger_effect_of_each(means, expected):
    cells = [[{"score": mean}] * 2 for mean in means]
    assert analysis.estimate_from_means(analysis.compute_tricks_minus_algorithm, *cells) == (expected,) * 3


def test_the_manual_has_the_tables_of_the_committed_runs():
    page = (ROOT / "docs/tricks.md").read_text(encoding="utf-8")
    for table in analysis.format_tables(runs.load_cells(ROOT / "benchmarks/results")).split("\n\n"):
        assert table in page


def test_the_manuals_verdicts_follow_from_eight_seeds_a_cell():
    page = (ROOT / "docs/tricks.md").read_text(encoding="utf-8").replace("*", "").replace(" †", "")
    cells = runs.load_cells(ROOT / "benchmarks/results")
    assert all(sorted(run["seed"] for run in cells[cell] if "score" in run) == [*range(1, 9)] for cell in REPRODUCTION)
    for name, contrast, rows in analysis.CONTRASTS:
        if "no tricks" in rows:  # they have no such row
            continue
        verdicts = []
        for column, env_id in enumerate(ENV_IDS):
            theirs = contrast(*(PUBLISHED[row][column][0] for row in rows))
            _, low, high = analysis.estimate_from_means(contrast, *(cells[row, env_id] for row in rows))
            verdicts.append("undecided" if low <= 0 <= high else "holds" if low * theirs > 0 else "fails")
        assert f"| {name} | {' | '.join(verdicts)} |" in page


def test_failed_runs_are_listed_and_results_of_different_code_are_refused():
    write_results(
        lambda run: {"error": "it broke"} if run["script"] == "trpo.py" and run["seed"] > 1 else {"score": 100}
    )
    text = analysis.format_tables(runs.load_cells(RESULTS))
    assert "| TRPO | **100**, n=1, **7 failed** |" in text and "| TRPO+ minus TRPO |  |  |  |" in text
    assert text.count(": it broke") == 2 * 3 * 7
    write_results(lambda run: {"score": 100}, code="other", filename="other.jsonl")
    with pytest.raises(SystemExit, match="different code"):
        runs.load_cells(RESULTS)


def test_results_of_other_code_are_refused_before_any_run(monkeypatch):
    monkeypatch.setattr(tricks, "run_missing_jobs", lambda *args: pytest.fail("the runs were started"))
    write_results(lambda run: {"score": 100}, code="other")
    with pytest.raises(SystemExit, match="other code or libraries.*another --results"):
        tricks.main()


def test_runs_that_relied_on_the_released_defaults_count_as_done_and_later_ones_do_not(monkeypatch):
    monkeypatch.setattr(runs, "compute_code_hash", lambda *_: "same")
    settings = ABLATIONS[BASELINE_ROW, "Hopper-v4"]
    assert parse_flags(settings.own_flags) == ()
    record = dict(script="ppo.py", env_id="Hopper-v4", flags="", command="", code="same", score=1)
    (RESULTS / "mujoco").mkdir(parents=True)
    write_jsonl(RESULTS / "mujoco/runs.jsonl", [record | {"seed": 31}, record | {"seed": 32, "format": 2}])
    jobs = runs.plan_missing_jobs(RESULTS)
    seeds = [job.seed for job in jobs if (job.env_id, job.flags) == ("Hopper-v4", settings.get_flags())]
    assert seeds == [32, 33, 34, 35] and len(jobs) == 249


def test_a_run_of_the_study_reaches_its_cell(monkeypatch):
    settings = REPRODUCTION["TRPO+", "Hopper-v4"]
    short = settings._replace(own_flags=f"{settings.own_flags} total-timesteps=2048 eval-episodes=1", seeds=[1])
    monkeypatch.setattr(runs, "STUDY", {("TRPO+", "Hopper-v4"): short})
    tricks.run_missing_jobs(runs.plan_missing_jobs(RESULTS), tricks.make_backend(1, None, 1, ()))
    assert runs.plan_missing_jobs(RESULTS) == []
    ((run,),) = runs.load_cells(RESULTS).values()
    assert run["score"] > 0 and "--target-kl=0.04" in run["command"]
