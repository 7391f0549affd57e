"""Run a grid of scripts x environments x seeds x flag variants, or a screen of many factors, here or on Slurm.

    python benchmarks/sweep.py --scripts ppo.py my_ppo.py --env-ids Hopper-v4 Walker2d-v4 --seeds 1 2 3
    python benchmarks/sweep.py --scripts my_ppo.py --env-ids Hopper-v4 Walker2d-v4 --runs 24 \\
        --factors gamma=0.98,0.995 tanh "num-envs=8 num-steps=512 vs defaults"

Run the same command again to do whatever is missing or has failed.
"""

import itertools
import shlex
from dataclasses import dataclass
from pathlib import Path

import tyro

from sweep_lib.design import draw_design
from sweep_lib.factors import parse_factors
from sweep_lib.flags import check_flags_supported, parse_flags
from sweep_lib.job import Job
from sweep_lib.scheduler import (
    DEFAULT_SLURM_MINUTES,
    DEFAULT_WORKER_COUNT,
    check_scripts_exist,
    make_backend,
    run_missing_jobs,
)


@dataclass
class Sweep:
    """Run a grid or a screen, and skip the runs that are already done with the same settings and the same code."""

    scripts: tuple[Path, ...]  # any of the eight, or your own copies
    env_ids: tuple[str, ...]  # Gymnasium ids
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)  # grid: a run for each
    variants: tuple[str, ...] = ("",)  # grid: quoted flags without leading dashes: "" "no-tanh" "gamma=0.9 num-envs=8"
    factors: tuple[str, ...] = ()  # screen: two levels each, as gamma=0.98,0.995 or tanh or "FLAGS vs FLAGS"
    runs: int = 0  # screen: the number of runs of each script, over all environments
    first_seed: int = 1  # screen: seeds the design; the runs have consecutive seeds from this one
    flags: str = ""  # for all runs, in the form of a variant: "total-timesteps=200000"
    out: Path = Path("results")  # directory for the result files
    workers: int = DEFAULT_WORKER_COUNT  # concurrent runs on this machine
    slurm: str | None = None  # submit job arrays to this Slurm partition instead
    slurm_minutes: int = DEFAULT_SLURM_MINUTES  # time limit for each Slurm job
    slurm_parameters: tuple[str, ...] = ()  # passed to submitit's SlurmExecutor: mem=4G account=lab gpus_per_node=1


def plan_grid(sweep: Sweep) -> list[Job]:
    if sweep.runs or sweep.first_seed != Sweep.first_seed:
        raise SystemExit("--runs and --first-seed require --factors")
    grid = itertools.product(sweep.seeds, sweep.env_ids, sweep.scripts, sweep.variants)
    return [
        Job(script, env_id, seed, parse_flags(f"{sweep.flags} {variant}"), sweep.out)
        for seed, env_id, script, variant in grid
    ]


def plan_screen(sweep: Sweep) -> list[Job]:
    if (sweep.seeds, sweep.variants) != (Sweep.seeds, Sweep.variants):
        raise SystemExit("--factors cannot be combined with --seeds or --variants: use --first-seed and --flags")
    if sweep.first_seed < 0:
        raise SystemExit(f"--first-seed must be at least 0, got {sweep.first_seed}")
    shared_flags = parse_flags(sweep.flags)
    factors = parse_factors(sweep.factors, shared_flags)
    env_ids = sorted(set(sweep.env_ids))
    task_indices, levels = draw_design(sweep.runs, len(factors), len(env_ids), sweep.first_seed)
    check_scripts_exist(sweep.scripts)
    for script in sweep.scripts:
        check_flags_supported(script, itertools.chain(shared_flags, *itertools.chain(*factors)))

    screen = {"flags": shlex.join(shared_flags), "factors": [list(map(shlex.join, factor)) for factor in factors]}
    jobs = []
    # Each run has its own seed, because the intervals assume independent errors.
    for seed, task_index, run_levels in zip(itertools.count(sweep.first_seed), task_indices, levels.tolist()):
        flags = sum((factor[level] for factor, level in zip(factors, run_levels, strict=True)), shared_flags)
        for script in sweep.scripts:
            jobs.append(Job(script, env_ids[task_index], seed, flags, sweep.out, screen | {"levels": run_levels}))
    return jobs


def main(sweep: Sweep) -> None:
    if not (sweep.scripts and sweep.env_ids):
        raise SystemExit("--scripts and --env-ids each require at least one value")
    backend = make_backend(sweep.workers, sweep.slurm, sweep.slurm_minutes, sweep.slurm_parameters)
    run_missing_jobs(plan_screen(sweep) if sweep.factors else plan_grid(sweep), backend)


if __name__ == "__main__":
    main(tyro.cli(Sweep, config=(tyro.conf.DisallowNone,)))
