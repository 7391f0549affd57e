"""A run's score and learning curve, from the run directories of its attempts."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator, ScalarEvent

CURVE_POINT_COUNT = 100
SCORED_FRACTION = 0.05
START_TIME_FILENAME = "start_time.txt"


def read_settings(run_dir: Path) -> dict[str, Any]:
    return json.loads((run_dir / "settings.json").read_text())


def read_checkpoint_step(run_dir: Path) -> int:
    import torch  # slow to import, and needed only after a requeue

    return torch.load(run_dir / "checkpoint.pt", map_location="cpu", weights_only=True)["step"]


def read_events(run_dir: Path) -> dict[str, list[ScalarEvent]]:
    accumulator = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    return {tag: accumulator.Scalars(tag) for tag in accumulator.Tags()["scalars"]}


def summarize_run(run_dirs: list[Path]) -> dict[str, Any]:
    """Each of `run_dirs` resumes the one before it. Time in the queue between them is not counted."""
    episodes = []
    elapsed_seconds = 0.0
    for run_dir in run_dirs:
        events = read_events(run_dir)
        start_time = float((run_dir / START_TIME_FILENAME).read_text()) - elapsed_seconds
        # The next attempt repeats the steps after the checkpoint.
        last_step = math.inf if run_dir == run_dirs[-1] else read_checkpoint_step(run_dir)
        for event in events.get("charts/episodic_return", []):
            if event.step <= last_step:
                elapsed_seconds = event.wall_time - start_time
                episodes.append((event.step, elapsed_seconds, event.value))
    if not episodes:
        raise RuntimeError("no episode ended, so the run has no score: raise total-timesteps")
    steps, seconds, returns = np.array(episodes).T

    settings = read_settings(run_dirs[-1])
    total_timesteps = settings["total_timesteps"]
    scored_returns = returns[steps > (1 - SCORED_FRACTION) * total_timesteps]
    if not scored_returns.size:  # episodes of a fixed length end together, one in each environment
        scored_returns = returns[-settings.get("num_envs", 1) :]
    if not np.isfinite(returns).all():
        raise RuntimeError("charts/episodic_return holds NaN or infinity")
    bins = np.minimum((steps - 1) * CURVE_POINT_COUNT // total_timesteps, CURVE_POINT_COUNT - 1)
    masks = [bins == index for index in np.unique(bins)]
    evaluations = events.get("eval/episodic_return")
    return {
        "score": float(f"{scored_returns.mean():.7g}"),
        "evaluation": float(f"{evaluations[-1].value:.7g}") if evaluations else None,
        "steps": [int(steps[mask].max()) for mask in masks],
        "seconds": [round(seconds[mask].max(), 1) for mask in masks],
        "returns": [float(f"{returns[mask].mean():.5g}") for mask in masks],
    }
