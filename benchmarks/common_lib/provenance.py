"""What a result was made with: the code, the libraries and the machine."""

import ast
import hashlib
import os
import platform
import shutil
import subprocess
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

LIBRARIES = ("numpy", "torch", "gymnasium", "mujoco")


def read_local_sources(script: Path, modules: Iterable[str] = ()) -> list[str]:
    """The source, without comments, of `script` and its imports from its own directory or the working directory."""
    sources: dict[Path, str] = {}

    def visit_module(name: str, importer: Path) -> None:
        for directory in (importer.parent, Path()):
            base = directory.joinpath(*name.split("."))
            for path in (base.with_suffix(".py"), base / "__init__.py"):
                if path.is_file():
                    visit_file(path)

    def visit_file(path: Path) -> None:
        if path.resolve() in sources:
            return
        tree = ast.parse(path.read_bytes(), path)
        sources[path.resolve()] = ast.unparse(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = getattr(node, "module", None)
                for alias in node.names:
                    for name in [package, f"{package}.{alias.name}"] if package else [alias.name]:
                        visit_module(name, importer=path)

    visit_file(script)
    for module in modules:
        visit_module(module, importer=script)
    return list(sources.values())


def compute_digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:10]


def get_versions(*extra_libraries: str) -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES + extra_libraries}


def compute_code_hash(script: Path, env_id: str) -> str:
    """Saved results are matched by this hash, so a change to its inputs would invalidate all of them."""
    return compute_digest((read_local_sources(script, env_id.split(":")[:-1]), get_versions()))


def get_commit() -> str | None:
    """None outside a repository, or if git is not installed."""
    if not shutil.which("git"):
        return None
    process = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True, text=True)
    return process.stdout.strip() or None


def get_provenance() -> dict[str, str | None]:
    machine = f"{platform.system()} {platform.machine()}, {os.process_cpu_count()} cores"
    return {"commit": get_commit(), "python": platform.python_version(), "machine": machine}
