"""Balanced two-level designs, blocked by task."""

import math

import numpy as np

RESTART_COUNT = 10
MIN_RUNS_PER_TASK = 4  # two at each level, so that a task's effect has an interval
MIN_RESIDUAL_DEGREES = 4


def check_run_count(run_count: int, factor_count: int, task_count: int) -> None:
    parameter_count = factor_count + 2 * task_count - 1  # of the model for one factor's effects by task
    multiple = 2 * task_count
    minimum = max(MIN_RUNS_PER_TASK * task_count, parameter_count + MIN_RESIDUAL_DEGREES)
    minimum = math.ceil(minimum / multiple) * multiple
    if run_count < minimum or run_count % multiple:
        raise SystemExit(
            f"--runs must be a multiple of {multiple} and at least {minimum} for {factor_count} factors "
            f"on {task_count} environments, got {run_count}"
        )


def improve_column(signs: np.ndarray, column: int, same_task: np.ndarray) -> bool:
    """Apply the swap of two runs of one task that most reduces the column's squared products with the other columns.

    The cost is x' Q x, and counts the products over all runs and within each task. Returns whether a swap reduced it.
    """
    x = signs[:, column]
    q = (signs @ signs.T - np.outer(x, x)) * (1 + same_task)
    flip_changes = q.diagonal() - x * (q @ x)
    swap_changes = (flip_changes[:, None] + flip_changes - 2 * q) * (same_task & (x[:, None] != x))
    if swap_changes.min() >= 0:
        return False
    signs[np.unravel_index(swap_changes.argmin(), swap_changes.shape), column] *= -1
    return True


def draw_design(run_count: int, factor_count: int, task_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each run's task index, and its level (0 or 1) of each factor.

    Within every task each level occurs equally often, and the factors are as uncorrelated as local search finds.
    Orthogonal arrays exist only for some run counts, and do not in general split into balanced blocks.
    """
    check_run_count(run_count, factor_count, task_count)
    rng = np.random.default_rng(seed)
    task_indices = np.arange(run_count) % task_count  # interleaved, so that an unfinished screen covers all tasks
    same_task = task_indices[:, None] == task_indices
    balanced = np.tile(np.repeat([-1.0, 1.0], run_count // task_count // 2)[:, None, None], (task_count, factor_count))
    candidates = [rng.permuted(balanced, axis=0).reshape(run_count, factor_count) for _ in range(RESTART_COUNT)]
    for signs in candidates:
        while sum(improve_column(signs, column, same_task) for column in range(factor_count)):
            pass
    best = max(candidates, key=lambda signs: round(np.linalg.slogdet(signs.T @ signs).logabsdet, 6))  # D-optimality
    return task_indices, (best > 0).astype(int)
