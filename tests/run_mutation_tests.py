"""Test the tests: apply classic mistakes to a copy of the project, one at a time, and check that a test fails for each.

    python tests/run_mutation_tests.py [PART OF A NAME ...]

The test that compares the scripts' text is left out, since it would fail for most of them regardless of their meaning.
"""

import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from mutations import MUTATIONS, ROOT, apply_mutation


def run_tests(directory, mutation):
    os.chdir(directory)
    sys.path[:] = [directory, *(path for path in sys.path if Path(path) not in (ROOT, ROOT / "tests"))]
    sys.stdout = open("report.txt", "w")  # noqa: SIM115
    selection = [] if mutation.tests.startswith("exact") else ["-k", mutation.script]
    sys.exit(pytest.main([f"tests/test_{mutation.tests}.py", "-n0", "-xq", "--tb=line", *selection]))


def find_failing_test(context, mutation):
    with tempfile.TemporaryDirectory() as directory:
        ignore = shutil.ignore_patterns(".*", "runs", "docs", "benchmarks", "released")
        shutil.copytree(ROOT, directory, ignore=ignore, dirs_exist_ok=True)
        Path(directory, f"{mutation.script}.py").write_text(apply_mutation(mutation))
        process = context.Process(target=run_tests, args=(directory, mutation))
        process.start()
        process.join()
        lines = Path(directory, "report.txt").read_text().splitlines()
        return next((line.split()[1] for line in lines if line.startswith("FAILED")), None)


if __name__ == "__main__":
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.utils.tensorboard", "gymnasium", "mujoco"])
    survivors = []
    for name, mutation in MUTATIONS.items():
        if any(part in name for part in sys.argv[1:] or [""]):
            failing_test = find_failing_test(context, mutation)
            print(f"{name}: {failing_test or 'SURVIVED'}", flush=True)
            survivors += [] if failing_test else [name]
    sys.exit(f"Survived: {survivors}" if survivors else 0)
