"""Steps per second, measured in alternating rounds with a process for each case."""

import multiprocessing
import os
import statistics
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

from speed_lib.cases import BenchmarkCase

ROUND_COUNT = 3
ROUND_SECONDS = 0.7  # a round lasts that long, and then to the end of a batch
PEER_LEARNING_STARTS = 100


def serve_rounds(case: BenchmarkCase, pipe: Any) -> None:
    """Train, and after each round send its steps per second and block until the next is requested."""
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115  (no progress bar)
    warmup_steps = PEER_LEARNING_STARTS
    if case.settings or case.library == "ours":
        warmup_steps = getattr(case.make_args(), "learning_starts", warmup_steps)
    updates_to_skip = 2 if case.script == "ddpg" else 0  # the first may still be part of the warm-up
    start: tuple[float, int] | None = None

    def on_update(global_step: int) -> None:
        nonlocal start, updates_to_skip
        if global_step <= warmup_steps:
            return
        if updates_to_skip:  # until updates have begun, and JAX has compiled them
            updates_to_skip -= 1
        elif start is None or time.perf_counter() - start[0] > ROUND_SECONDS:
            pipe.send(start and (global_step - start[1]) / (time.perf_counter() - start[0]))
            if not pipe.recv():
                raise SystemExit
            start = time.perf_counter(), global_step

    try:
        case.train(on_update)
    except Exception as error:
        pipe.send(error)


class CaseProcess(ExitStack):
    """A case in its own process, which runs only while it is being timed. Its first message means that it is ready."""

    def __init__(self, case: BenchmarkCase) -> None:
        super().__init__()
        self.case = case
        self.pipe, child_pipe = multiprocessing.Pipe()
        process = multiprocessing.get_context("forkserver").Process(target=serve_rounds, args=(case, child_pipe))
        process.start()
        child_pipe.close()
        self.callback(process.join)
        self.callback(self.request_exit)

    def request_exit(self) -> None:
        with suppress(BrokenPipeError):  # the process has failed, and this error would hide the cause
            self.pipe.send(False)

    def start_round(self) -> None:
        self.pipe.send(True)

    def receive_result(self) -> Any:
        if isinstance(result := self.pipe.recv(), Exception):
            raise RuntimeError(f"{self.case} failed") from result
        return result

    def measure_round(self) -> float:
        self.start_round()
        return self.receive_result()


def start_processes(stack: ExitStack, cases: list[BenchmarkCase]) -> list[CaseProcess]:
    processes = [stack.enter_context(CaseProcess(case)) for case in cases]
    for process in processes:
        process.receive_result()
    return processes


def measure_throughput(cases: list[BenchmarkCase]) -> dict[str, Any]:
    """Each library's steps per second, in the configuration that was fastest in a trial round."""
    with ExitStack() as stack:
        processes = start_processes(stack, cases)
        fastest = {}
        for library in dict.fromkeys(case.library for case in cases):
            candidates = [process for process in processes if process.case.library == library]
            fastest[library] = max(candidates, key=CaseProcess.measure_round) if len(candidates) > 1 else candidates[0]
        rounds = [
            {library: round(process.measure_round(), 1) for library, process in fastest.items()}
            for _ in range(ROUND_COUNT)
        ]
    configurations = {
        library: [process.case.torch_threads, process.case.use_subprocesses] for library, process in fastest.items()
    }
    return {"rounds": rounds, "threads_and_subprocesses": configurations}


def measure_simulator_limit(env_id: str) -> dict[str, Any]:
    """Random actions in one process for each core, all at once."""
    rates = []
    with ExitStack() as stack:
        processes = start_processes(stack, [BenchmarkCase("simulator", "", env_id)] * (os.process_cpu_count() or 1))
        for _ in range(ROUND_COUNT):
            for process in processes:
                process.start_round()
            rates.append(sum(process.receive_result() for process in processes))
    return {"steps_per_second": round(statistics.median(rates))}
