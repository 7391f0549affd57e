"""Time the scripts beside Stable-Baselines3, SBX and the bare simulator. Run it on an idle machine.

    python benchmarks/speed.py

Each measurement is added to the results file as it arrives, and one that is there is not repeated. The tables are
then written again from that file.
"""

import multiprocessing
import re
from pathlib import Path

import tyro

from common_lib.provenance import get_provenance, get_versions
from common_lib.records import read_jsonl, write_jsonl
from speed_lib.plan import plan_measurements
from speed_lib.tables import format_tables

KEY_FIELDS = ("script", "env_id", "cell")


def main(
    results: Path = Path("benchmarks/results/speed.jsonl"), out: Path = Path("docs/speed-tables.md"), only: str = ""
) -> None:
    """Measure what is missing from the results, and write the tables.

    Args:
        results: one measurement to a line; delete it, or lines of it, to measure again
        out: the Markdown page to write
        only: a regular expression; measure only what matches it, by names such as "ppo Walker2d-v4 ours, 16"
    """
    preload = ["torch._dynamo", "torch.utils.tensorboard", "mujoco", "sb3_contrib", "sbx", "__main__"]
    multiprocessing.set_forkserver_preload(preload)
    plan = plan_measurements()
    saved = read_jsonl(results) if results.exists() else []
    records = {tuple(record[name] for name in KEY_FIELDS): record for record in saved}
    for key, measure in plan.items():
        if key not in records and re.search(only, " ".join(key)):
            versions = get_versions("stable-baselines3", "sb3-contrib", "sbx-rl", "jax")
            print(*key, measured := measure(), flush=True)
            records[key] = (
                dict(zip(KEY_FIELDS, key, strict=True)) | measured | get_provenance() | {"versions": versions}
            )
            write_jsonl(results, records.values())
    if not records:
        raise SystemExit(f"{results} has no measurements, and --only {only!r} matches none")
    out.write_text(format_tables([records[key] for key in plan if key in records]))


if __name__ == "__main__":
    tyro.cli(main)
