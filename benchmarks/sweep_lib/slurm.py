"""Running jobs as Slurm job arrays."""

import json
import re
import shlex
import signal
import subprocess
import threading
import time
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from sweep_lib.job import Job

LOG_DIRECTORY = "runs/slurm"
POLL_INTERVAL_SECONDS = 15


def parse_parameters(assignments: tuple[str, ...]) -> dict[str, Any]:
    """Parse NAME=VALUE pairs. A value is JSON where it parses as JSON, and otherwise a string."""
    parameters = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not separator:
            raise SystemExit(f"--slurm-parameters takes NAME=VALUE pairs, got {assignment!r}")
        try:
            value = json.loads(text)
        except json.JSONDecodeError:
            value = text
        parameters[name.replace("-", "_")] = value
    return parameters


def get_max_array_size() -> int:
    config = subprocess.check_output(["scontrol", "show", "config"], text=True)
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)
    return max(1, min(map(int, limits)))  # 0 disables arrays, and submitit submits a single job without one


def query_queue(*options: str) -> list[str] | None:
    """The words that squeue prints, or None if it failed, as it does when the controller is busy."""
    process = subprocess.run(["squeue", "--all", "--noheader", *options], stdout=subprocess.PIPE, text=True)
    return None if process.returncode else process.stdout.split()


def wait_for_jobs(job_ids: set[str]) -> None:
    """submitit's own wait needs Slurm's accounting to see a killed job, and would return when a job is requeued."""
    while (queued_ids := query_queue("--me", "--format=%F")) is None or job_ids.intersection(queued_ids):
        time.sleep(POLL_INTERVAL_SECONDS)


def run_on_node(job: Job, submission_id: str, minutes: int) -> None:
    """Slurm sends SIGTERM to the script too, which saves its checkpoint. This process stays to record the reason."""
    import submitit

    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's early warning would kill the script, which inherits this

    def get_stop_reason() -> str:
        job_id = submitit.JobEnvironment().job_id
        if query_queue("--states=all", f"--jobs={job_id}", "--format=%r") == ["TimeLimit"]:
            return f"timeout: Slurm job {job_id} reached its time limit of {minutes} min; "
        return f"Slurm job {job_id} was preempted, requeued or cancelled; " if terminated.is_set() else ""

    job.run(submission_id, get_stop_reason)


class SlurmBackend:
    def __init__(self, partition: str, minutes: int, assignments: tuple[str, ...] = ()) -> None:
        import submitit  # imports modules that Windows lacks

        parameters = {"partition": partition, "time": minutes, "cpus_per_task": 1} | parse_parameters(assignments)
        if not isinstance(parameters["time"], int) or parameters["time"] < 1:
            raise SystemExit(f"The Slurm time limit must be a positive number of minutes, got {parameters['time']}")
        self.minutes = parameters["time"]
        setup: Any = parameters.get("setup", [])
        import_path = shlex.quote(str(Path(__file__).resolve().parent.parent))  # the node unpickles these modules
        export = f"export PYTHONPATH={import_path}${{PYTHONPATH:+:$PYTHONPATH}}"
        parameters["setup"] = [*([setup] if isinstance(setup, str) else setup), export]
        try:
            self.executor = submitit.SlurmExecutor(LOG_DIRECTORY)
            self.executor.update_parameters(**parameters)
        except (RuntimeError, ValueError) as error:
            raise SystemExit(f"Cannot use --slurm {partition}: {error}") from None

    def __call__(self, jobs: list[Job], submission_id: str) -> None:
        from submitit.core.utils import FailedJobError

        function = partial(run_on_node, submission_id=submission_id, minutes=self.minutes)
        job_ids = set()
        for part in batched(jobs, get_max_array_size(), strict=False):
            try:
                array = self.executor.map_array(function, part)
            except FailedJobError as error:
                raise SystemExit(f"sbatch refused {len(part)} runs: {error}") from None
            job_id = array[0].job_id.partition("_")[0]
            job_ids.add(job_id)
            print(f"Submitted {len(part)} runs as Slurm job {job_id}; its logs are in {LOG_DIRECTORY}", flush=True)
        wait_for_jobs(job_ids)
