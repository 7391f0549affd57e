"""The table and the picture of a screen."""

import json
import shlex
from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure

from common_lib.markdown import format_table
from common_lib.records import Record, select_finished
from report_lib.cells import Cells, format_failures, get_scores, group_into_cells
from report_lib.effects import estimate_effects
from report_lib.plots import plot_intervals
from report_lib.statistics import Estimate


def group_screens(runs: list[Record]) -> list[Cells]:
    """Runs with the same script, code, shared flags and factors are one screen, even from several commands."""

    by_settings = defaultdict(list)
    for run in runs:
        by_settings[json.dumps([run["script"], run["screen"]["flags"], run["screen"]["factors"]])].append(run)
    screens = []
    for _, group in sorted(by_settings.items()):
        # The hash covers the module of a module:Id, so only two hashes on one task show that the code changed.
        if len({(run["env_id"], run["code"]) for run in group}) == len({run["env_id"] for run in group}):
            screens.append(group)
        else:
            screens += [
                [run for run in group if run["code"] == code] for code in sorted({run["code"] for run in group})
            ]
    return [group_into_cells(screen, lambda run: run["script"]) for screen in screens]


def format_factor(levels: list[str]) -> str:
    first, second = (" ".join(flag.removeprefix("--") for flag in shlex.split(level)) for level in levels)
    if first.partition("=")[0] == second.partition("=")[0] and " " not in first + second:
        second = second.partition("=")[2]
    return f"{first or 'defaults'} -> {second or 'defaults'}"


def format_effect(effect: Estimate) -> str:
    return f"**{effect.format('+.2f')}**" if effect.excludes(0) else effect.format("+.2f")


def format_task_table(cells: Cells) -> str:
    lines = []
    for (_, env_id), runs in cells.items():
        scores = get_scores(runs)
        values = [scores.mean(), scores.std(ddof=1), scores.min(), scores.max()] if len(scores) > 1 else []
        columns = [f"{value:.5g}" for value in values] or [""] * 4
        lines.append([env_id, str(len(scores)), str(len(runs) - len(scores)), *columns])
    return format_table(["task", "finished", "failed", "mean", "standard deviation", "worst", "best"], lines)


def report_screen(cells: Cells) -> tuple[str, Figure]:
    runs = [run for cell in cells.values() for run in cell]
    finished = select_finished(runs)
    screen = runs[0]["screen"]
    labels = [format_factor(factor) for factor in screen["factors"]]
    levels = np.array([run["screen"]["levels"] for run in finished]).reshape(-1, len(labels))
    effects = estimate_effects(np.array([run["env_id"] for run in finished]), levels, get_scores(finished))
    order = np.argsort([-abs(effect.value) for effect in effects.overall], stable=True)
    panels = {"overall": effects.overall} | effects.by_task
    panels = {title: [estimates[index] for index in order] for title, estimates in panels.items()}

    header = ["factor", *panels]
    lines = [
        [f"`{labels[index]}`", *map(format_effect, row)] for index, *row in zip(order, *panels.values(), strict=True)
    ]
    if failed_levels := [run["screen"]["levels"] for run in runs if "error" in run]:
        header.append("failed runs by level")
        for line, second_count in zip(lines, np.sum(failed_levels, axis=0)[order], strict=True):
            line.append(f"{len(failed_levels) - second_count} -> {second_count}")

    title = f"{runs[0]['script']} {screen['flags']}".strip()
    code_hashes = ", ".join(sorted({run["code"] for run in runs}))
    sections = [
        f"## `{title}`\n",
        f"{len(finished)} of {len(runs)} runs finished, with code {code_hashes}. An effect is the change in score from "
        "the first level to the second, in standard deviations of a task's scores. Bold 95% intervals exclude zero.\n",
        format_table(header, lines),
        format_task_table(cells),
    ]
    if omitted := [env_id for _, env_id in cells if env_id not in effects.by_task]:
        sections.append(f"Left out of the effects, for lack of two different scores: {', '.join(omitted)}.\n")
    xlabel = "change in score, in standard deviations of a task's scores"
    figure = plot_intervals([labels[index] for index in order], panels, xlabel, null_value=0)
    return "\n".join(sections) + format_failures(cells), figure
