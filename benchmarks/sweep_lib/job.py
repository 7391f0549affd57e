"""One run of a script, in a subprocess."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from common_lib.provenance import compute_code_hash, get_provenance, get_versions
from common_lib.records import Record, get_run_name, save_record
from sweep_lib.flags import Flags, get_supported_flags
from sweep_lib.scoring import START_TIME_FILENAME, read_checkpoint_step, read_settings, summarize_run

RECORD_FORMAT = 2  # the records of version 0.1.0 have no "format"
ERROR_LINE_COUNT = 8


@dataclass(frozen=True)
class Job:
    script: Path
    env_id: str
    seed: int
    flags: Flags
    output_directory: Path
    screen: dict[str, Any] | None = field(default=None, hash=False)  # shared flags, factors, and this run's levels

    def get_arguments(self) -> list[str]:
        return [self.script.as_posix(), f"--env-id={self.env_id}", f"--seed={self.seed}", *self.flags]

    def make_record(self) -> Record:
        """The fields that identify the run, with the hash of the code as it is now."""
        record = {
            "format": RECORD_FORMAT,
            "script": self.script.as_posix(),
            "env_id": self.env_id,
            "flags": shlex.join(self.flags),
            "seed": self.seed,
            "command": shlex.join(["python", *self.get_arguments()]),
            "code": compute_code_hash(self.script, self.env_id),
            "versions": get_versions(),
        }
        return record | ({"screen": self.screen} if self.screen else {})

    def run(self, submission_id: str, get_stop_reason: Callable[[], str] = str) -> None:
        """Train and save the record. A second call with the same `submission_id` resumes from the last checkpoint."""
        record = self.make_record() | get_provenance()
        try:
            run_dirs = self.train(Path("runs", f"{get_run_name(record)}__{submission_id}"))
            record |= summarize_run(run_dirs) | {"run_dirs": [run_dir.as_posix() for run_dir in run_dirs]}
        except Exception as error:  # no failure of this run may stop the others
            record["error"] = get_stop_reason() + str(error).replace(f"{Path.cwd()}{os.sep}", "")
        save_record(self.output_directory, record)
        print(f"{record['command']}: {record.get('error') or record['score']}", flush=True)

    def train(self, first_run_dir: Path) -> list[Path]:
        """Return the run directories that make up the run, in order."""
        supported_flags = get_supported_flags(self.script)
        resumed_dirs = []
        for attempt in count(1):
            run_dir = first_run_dir if attempt == 1 else Path(f"{first_run_dir}__attempt{attempt}")
            if not run_dir.exists():
                break
            if "resume" in supported_flags and (run_dir / "checkpoint.pt").exists():
                resumed_dirs.append(run_dir)

        command = [sys.executable, *self.get_arguments(), f"--run-dir={run_dir}"]
        if "num-threads" in supported_flags:
            command.insert(2, "--num-threads=1")  # the sweep fills the cores with runs; the user's flag overrides it
        if resumed_dirs:
            if read_checkpoint_step(resumed_dirs[-1]) >= read_settings(resumed_dirs[-1])["total_timesteps"]:
                return resumed_dirs  # stopped after training, and the scripts refuse to resume a finished run
            command.append(f"--resume={resumed_dirs[-1]}")
        run_script(command, run_dir)
        return [*resumed_dirs, run_dir]


def run_script(command: list[str], run_dir: Path) -> None:
    """The output goes straight to a file, so that it survives if this process is killed."""
    run_dir.mkdir(parents=True)
    (run_dir / START_TIME_FILENAME).write_text(str(time.time()))
    output_path = run_dir / "output.txt"
    with output_path.open("wb") as output:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}  # keeps a traceback after the lines printed before it
        exit_code = subprocess.call(command, stdout=output, stderr=subprocess.STDOUT, env=environment)
    if exit_code:
        lines = output_path.read_text(encoding="utf-8", errors="replace").strip().splitlines()
        raise RuntimeError(f"exit code {exit_code}: {' '.join(lines[-ERROR_LINE_COUNT:])}")
