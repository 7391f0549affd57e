"""Running the jobs that have no result yet."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from uuid import uuid4

from common_lib.records import get_run_name, load_records, save_record, select_finished
from sweep_lib.job import Job
from sweep_lib.slurm import SlurmBackend

type Backend = Callable[[list[Job], str], None]  # runs the jobs under a submission id, and waits for them
DEFAULT_WORKER_COUNT = os.process_cpu_count() or 1
DEFAULT_SLURM_MINUTES = 240


def run_locally(worker_count: int, jobs: list[Job], submission_id: str) -> None:
    with ThreadPoolExecutor(worker_count) as pool:
        list(pool.map(lambda job: job.run(submission_id), jobs))


def make_backend(workers: int, slurm: str | None, slurm_minutes: int, slurm_parameters: tuple[str, ...]) -> Backend:
    if slurm:
        return SlurmBackend(slurm, slurm_minutes, slurm_parameters)
    if slurm_parameters:
        raise SystemExit("--slurm-parameters requires --slurm PARTITION")
    if workers < 1:
        raise SystemExit(f"--workers must be at least 1, got {workers}")
    return partial(run_locally, workers)


def select_unfinished(run_names: dict[Job, str]) -> list[Job]:
    finished = {
        (directory, get_run_name(record))
        for directory in {job.output_directory for job in run_names}
        for record in select_finished(load_records(directory))
    }
    return [job for job, name in run_names.items() if (job.output_directory, name) not in finished]


def check_scripts_exist(scripts: Iterable[Path]) -> None:
    for script in scripts:
        if not script.is_file():
            raise SystemExit(f"The script {script} does not exist")


def run_missing_jobs(jobs: list[Job], backend: Backend) -> None:
    check_scripts_exist(job.script for job in jobs)
    records = {job: job.make_record() for job in jobs}
    run_names = {job: get_run_name(record) for job, record in records.items()}
    missing = select_unfinished(run_names)
    print(f"{len(missing)} of {len(records)} runs to do", flush=True)
    if not missing:
        return
    for job in missing:
        save_record(job.output_directory, records[job] | {"error": "did not finish"})  # keeps a killed run in reports
    backend(missing, uuid4().hex[:8])
    if failed := [records[job]["command"] for job in select_unfinished(run_names)]:
        raise SystemExit(
            "\n".join([f"{len(failed)} of {len(missing)} runs failed; their result files say why:", *failed])
        )
