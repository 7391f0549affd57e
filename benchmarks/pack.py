"""Merge a sweep's per-run JSON files into one JSON Lines file, to commit it.

python benchmarks/pack.py results
"""

from pathlib import Path

import tyro

from common_lib.records import PACKED_FILENAME, load_records, pack_records


def main(directories: tuple[Path, ...], /) -> None:
    """Move the runs of each directory into its runs.jsonl. A sweep may be running meanwhile.

    Args:
        directories: what sweep.py was given as --out
    """
    for directory in directories:
        if not directory.is_dir() or not load_records(directory):
            raise SystemExit(f"{directory} is not a directory with results")
        print(f"{directory / PACKED_FILENAME} has {pack_records(directory)} runs")


if __name__ == "__main__":
    tyro.cli(main)
