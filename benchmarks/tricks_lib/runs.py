"""Matching saved runs to the cells of the study, and planning the missing ones."""

import shlex
from pathlib import Path

from common_lib.provenance import compute_code_hash
from common_lib.records import Record, load_records, select_finished
from report_lib.cells import Cells
from sweep_lib.flags import parse_flags
from sweep_lib.job import Job
from sweep_lib.scheduler import check_scripts_exist
from tricks_lib.settings import STUDY, CellSettings

STUDY_DIRECTORY = "tricks"
RELEASED_BASELINE_DIRECTORY = "mujoco"  # where version 0.1.0 saved the ablations' baseline


def select_matching_runs(records: list[Record], env_id: str, settings: CellSettings) -> list[Record]:
    flags = shlex.join(settings.get_flags())
    released_flags = shlex.join(parse_flags(settings.own_flags))
    return [
        run
        for run in records
        if (run["script"], run["env_id"]) == (settings.script.as_posix(), env_id)
        and run["flags"] == (flags if "format" in run else released_flags)
    ]


def load_cells(results: Path) -> Cells:
    records = load_records(results / STUDY_DIRECTORY) + load_records(results / RELEASED_BASELINE_DIRECTORY)
    cells = {}
    for (row, env_id), settings in STUDY.items():
        runs = select_matching_runs(records, env_id, settings)
        if len(code_hashes := sorted({run["code"] for run in runs})) > 1:
            raise SystemExit(f"{results} has {row} on {env_id} by different code, {code_hashes}: keep one")
        by_seed = {run["seed"]: run for run in runs + select_finished(runs)}  # a finished run supersedes a failure
        cells[row, env_id] = [by_seed[seed] for seed in sorted(by_seed)]
    return cells


def plan_missing_jobs(results: Path) -> list[Job]:
    """Refuses results of other code now, since load_cells would refuse the mixture after hours of runs."""
    check_scripts_exist(settings.script for settings in STUDY.values())
    jobs = []
    for (row, env_id), runs in load_cells(results).items():
        settings = STUDY[row, env_id]
        if runs and runs[0]["code"] != compute_code_hash(settings.script, env_id):
            raise SystemExit(
                f"{results} has {row} on {env_id} by other code or libraries than these; it used "
                f"{runs[0]['versions']}. Choose another --results, or report it with --no-run."
            )
        for seed in set(settings.seeds) - {run["seed"] for run in select_finished(runs)}:
            jobs.append(Job(settings.script, env_id, seed, settings.get_flags(), results / STUDY_DIRECTORY))
    return sorted(jobs, key=lambda job: job.seed)  # so that an unfinished study has runs in every cell
