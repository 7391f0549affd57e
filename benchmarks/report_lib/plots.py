"""Learning curves and interval plots."""

import math
import textwrap

import numpy as np
from matplotlib.figure import Figure

from common_lib.records import select_finished
from report_lib.cells import Cells, get_rows_and_env_ids
from report_lib.statistics import Estimate, compute_interval

DPI = 110
LABEL_WIDTH = 45  # characters


def plot_curves(cells: Cells, axis: str) -> Figure:
    rows, env_ids = get_rows_and_env_ids(cells)
    column_count = min(3, len(env_ids))
    row_count = math.ceil(len(env_ids) / column_count)
    size = max(7, 4.2 * column_count), 3.2 * row_count + 0.12 * len(rows)
    figure = Figure(figsize=size, dpi=DPI, layout="constrained")
    plots = {name: figure.add_subplot(row_count, column_count, i + 1, title=name) for i, name in enumerate(env_ids)}
    handles = {}
    for (row, env_id), runs in cells.items():
        if runs := select_finished(runs):
            # Only where every seed has data, so that the mean is over the same runs throughout.
            grid = np.linspace(max(run[axis][0] for run in runs), min(run[axis][-1] for run in runs), 100)
            returns = np.array([np.interp(grid, run[axis], run["returns"]) for run in runs])
            color = f"C{rows.index(row) % 10}"
            style = "o" if grid[0] == grid[-1] else ["-", "--", ":"][rows.index(row) // 10 % 3]
            (handles[row],) = plots[env_id].plot(grid, returns.mean(0), style, color=color, linewidth=1.2)
            if len(runs) > 1:
                plots[env_id].fill_between(grid, *compute_interval(returns), color=color, alpha=0.2, linewidth=0)
    for plot in plots.values():
        plot.set(xlabel=axis, ylabel="return")
        plot.grid(alpha=0.3)
    figure.legend(
        handles.values(), handles.keys(), loc="outside lower center", ncols=max(2, column_count), frameon=False
    )
    return figure


def plot_intervals(
    labels: list[str], panels: dict[str, list[Estimate]], xlabel: str, null_value: float | None = None
) -> Figure:
    """A panel for each title, with a line for each label. An interval that includes `null_value` is grey."""
    labels = [textwrap.fill(label, LABEL_WIDTH, break_on_hyphens=False) for label in labels]
    line_count = max(label.count("\n") + 1 for label in labels)
    size = 3.5 + max(4, 2 * len(panels)), 1.2 + len(labels) * (0.12 + 0.16 * line_count)
    figure = Figure(figsize=size, dpi=DPI, layout="constrained")
    plots = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for plot, (title, estimates) in zip(plots, panels.items(), strict=True):
        for index, estimate in enumerate(estimates):
            color = "C0" if null_value is None or estimate.excludes(null_value) else "0.6"
            plot.hlines(index, estimate.low, estimate.high, color=color)
            plot.plot(estimate.value, index, "o", color=color)
        if null_value is not None:
            plot.axvline(null_value, color="black", linewidth=0.8)
        plot.set_title(title, fontsize="medium")
        plot.set_ylim(len(labels) - 0.5, -0.5)
        plot.set_yticks(range(len(labels)), labels)
        plot.locator_params(axis="x", nbins=5)  # more tick labels would overlap
        plot.grid(alpha=0.3)
    figure.supxlabel(xlabel, fontsize="medium")
    return figure
