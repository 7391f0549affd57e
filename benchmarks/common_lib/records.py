"""Result storage. A results directory holds one JSON file for each run, a JSON Lines file of packed runs, or both.

Workers never write to a shared file, because neither appends nor locks are reliable across the nodes of a cluster.
"""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock

from common_lib.provenance import compute_digest

type Record = dict[str, Any]
PACKED_FILENAME = "runs.jsonl"


def get_run_name(record: Record) -> str:
    """The identity of a run: its command, its code, and the screen that it belongs to, if any."""
    prefix = re.sub(r"[^\w.]", "-", f"{Path(record['script']).stem}__{record['env_id']}__{record['seed']}")
    screen = [json.dumps(record["screen"])] if "screen" in record else []
    return f"{prefix}__{compute_digest((record['command'], record['code'], *screen))}"


def select_finished(records: Iterable[Record]) -> list[Record]:
    return [record for record in records if "error" not in record]


def write_atomically(path: Path, text: str) -> None:
    temporary_path = path.with_name(f"{uuid4().hex}.tmp")
    with temporary_path.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def read_jsonl(path: Path) -> list[Record]:
    try:
        return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]
    except json.JSONDecodeError as error:
        raise SystemExit(f"{path} is not valid JSON Lines: {error}") from None


def write_jsonl(path: Path, records: Iterable[Record]) -> None:
    write_atomically(path, "".join(json.dumps(record) + "\n" for record in records))


def save_record(directory: Path, record: Record) -> None:
    """A failure has its own filename, so that it cannot overwrite the result of a concurrent sweep."""
    name = get_run_name(record)
    failure_path = directory / f"{name}.failed.json"
    directory.mkdir(parents=True, exist_ok=True)
    write_atomically(failure_path if "error" in record else directory / f"{name}.json", json.dumps(record) + "\n")
    if "error" not in record:
        failure_path.unlink(missing_ok=True)


def read_run_files(paths: Iterable[Path]) -> list[Record]:
    """The records of per-run JSON files, oldest first."""
    records = []
    for path in paths:
        try:
            records.append((path.stat().st_mtime_ns, json.loads(path.read_text(encoding="utf-8"))))
        except FileNotFoundError:  # a running sweep removed it after the directory was listed
            continue
        except json.JSONDecodeError as error:
            raise SystemExit(f"{path} is not valid JSON: {error}") from None
    return [record for _, record in sorted(records, key=lambda entry: entry[0])]


def deduplicate_records(records: Iterable[Record]) -> list[Record]:
    """Keep the last record of each run, except that a failure never supersedes a finished run."""
    by_name: dict[str, Record] = {}
    for record in records:
        name = get_run_name(record)
        if "error" not in record or "error" in by_name.get(name, record):
            by_name[name] = record
    return [by_name[name] for name in sorted(by_name)]


def load_records(path: Path) -> list[Record]:
    """The runs of a results directory or of one JSON Lines file. A path that does not exist has none."""
    unpacked = read_run_files(path.glob("*.json"))  # first, because packing moves records from these to the others
    packed_paths = [path] if path.is_file() else sorted(path.glob("*.jsonl"))
    packed = [record for packed_path in packed_paths for record in read_jsonl(packed_path)]
    return deduplicate_records(record for record in packed + unpacked if is_run_record(record))


def is_run_record(value: Any) -> bool:
    return isinstance(value, dict) and {"script", "env_id", "seed", "command", "code"} <= value.keys()


def pack_records(directory: Path) -> int:
    """Move the per-run files of `directory` into its JSON Lines file, and return the number of runs in that file."""
    packed_path = directory / PACKED_FILENAME
    with FileLock(directory / ".pack.lock"):
        run_paths = [path for path in directory.glob("*.json") if any(map(is_run_record, read_run_files([path])))]
        # Rename before reading: a worker may write the same filename again before the deletion below.
        claimed_paths = []
        for path in run_paths:
            with suppress(FileNotFoundError):
                claimed_paths.append(path.rename(directory / f"{uuid4().hex}.json"))
        packed = read_jsonl(packed_path) if packed_path.exists() else []
        records = deduplicate_records(packed + read_run_files(claimed_paths))
        write_jsonl(packed_path, records)
        for path in claimed_paths:
            path.unlink()
    return len(records)
