"""The figure style and the command line that all lessons share."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

STYLE = {
    "axes.prop_cycle": cycler(color=["#0072b2", "#e69f00", "#009e73", "#cc79a7"]),  # distinct with color blindness
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.12,
    "font.size": 11,
    "legend.frameon": False,
    "lines.linewidth": 2,
}


def make_figure(title: str, panel_count: int = 1, sharey: bool = False) -> tuple[Figure, Any]:
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    return figure, figure.subplots(1, panel_count, sharey=sharey)


def run_lesson(plot_lesson: Callable[[], Figure]) -> None:
    """Save the figure of plot_lesson in a PNG file with the name of its module."""
    parser = argparse.ArgumentParser(description=plot_lesson.__globals__["__doc__"].splitlines()[0])
    parser.add_argument("--output-directory", type=Path, default="runs/lessons", help="default: %(default)s")
    path = parser.parse_args().output_directory / f"{Path(inspect.getfile(plot_lesson)).stem}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # more threads only slow down tensors this small
    with style.context(STYLE):
        plot_lesson().savefig(path, dpi=110)
    print(f"Figure: {path}")
