"""Repeat the study of Engstrom et al. (2020), "Implementation Matters", and measure what each trick of ppo.py is worth.

python benchmarks/tricks.py
"""

from pathlib import Path

import tyro

from common_lib.markdown import write_page
from sweep_lib.scheduler import DEFAULT_SLURM_MINUTES, DEFAULT_WORKER_COUNT, make_backend, run_missing_jobs
from tricks_lib.analysis import format_tables, plot_ablations
from tricks_lib.runs import load_cells, plan_missing_jobs


def main(
    results: Path = Path("results"),
    out: Path = Path("report"),
    run: bool = True,
    workers: int = DEFAULT_WORKER_COUNT,
    slurm: str | None = None,
    slurm_minutes: int = DEFAULT_SLURM_MINUTES,
    slurm_parameters: tuple[str, ...] = (),
) -> None:
    """Do the runs that are missing, then write tricks.md and tricks.png. Start it in the directory of the scripts.

    Args:
        results: directory for the result files
        out: directory for the tables and the picture
        run: with --no-run, report only the saved results
        workers: concurrent runs on this machine
        slurm: submit job arrays to this Slurm partition instead
        slurm_minutes: time limit for each Slurm job
        slurm_parameters: passed to submitit's SlurmExecutor: mem=4G account=lab
    """
    if run:
        run_missing_jobs(plan_missing_jobs(results), make_backend(workers, slurm, slurm_minutes, slurm_parameters))
    cells = load_cells(results)
    if not any(cells.values()):
        raise SystemExit(f"No results of this study in {results}")
    out.mkdir(parents=True, exist_ok=True)
    write_page(out / "tricks.md", format_tables(cells))
    plot_ablations(cells).savefig(out / "tricks.png")


if __name__ == "__main__":
    tyro.cli(main)
