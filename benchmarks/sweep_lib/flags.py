"""Command-line flags: the sweep's notation for them, and which ones a script accepts."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from pathlib import Path

type Flags = tuple[str, ...]
HELP_TIMEOUT_SECONDS = 300  # importing torch from a network file system can take minutes


def parse_flags(text: str) -> Flags:
    """Convert "gamma=0.9 no-tanh" to ("--gamma=0.9", "--no-tanh")."""
    try:
        return tuple(f"--{flag.removeprefix('--')}" for flag in shlex.split(text))
    except ValueError as error:
        raise SystemExit(f"Cannot parse the flags {text!r}: {error}") from None


def get_flag_name(flag: str) -> str:
    return flag.partition("=")[0].removeprefix("--").replace("_", "-")


def get_setting_name(flag: str) -> str:
    """The same for both forms of a switch."""
    return get_flag_name(flag).removeprefix("no-")


@cache
def run_help(script: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, script, "--help"],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"COLUMNS": "200", "NO_COLOR": "1"},  # no flag is wrapped or interrupted by an escape code
        timeout=HELP_TIMEOUT_SECONDS,
    )


def get_supported_flags(script: Path) -> set[str]:
    return {get_flag_name(flag) for flag in re.findall(r"--\w[\w-]*", run_help(script).stdout)}


def check_flags_supported(script: Path, flags: Iterable[str]) -> None:
    if run_help(script).returncode:
        raise SystemExit(f"{script} --help failed:\n{run_help(script).stderr}")
    supported = get_supported_flags(script)
    for name in map(get_flag_name, flags):
        if name not in supported:
            suggestions = "".join(f"; the closest is --{match}" for match in get_close_matches(name, supported, n=1))
            raise SystemExit(f"{script} has no flag --{name}{suggestions}")
