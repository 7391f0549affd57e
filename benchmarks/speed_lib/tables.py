"""The Markdown tables for what speed.py measured."""

from statistics import geometric_mean, median

from common_lib.markdown import format_table
from common_lib.records import Record

LIBRARIES = {"ours": "ours", "sb3": "SB3", "sbx": "SBX"}


def compute_rate(record: Record, library: str) -> float:
    return median(rates[library] for rates in record["rounds"])


def compute_ratio(record: Record, peer: str | None = None) -> float:
    """The median over rounds of our speed over a peer's: by default, the faster one's."""
    peers = [peer] if peer else [library for library in record["rounds"][0] if library != "ours"]
    return min(median(rates["ours"] / rates[peer] for rates in record["rounds"]) for peer in peers)


def has_peer(record: Record) -> bool:
    return "sb3" in record["rounds"][0]


def format_summary(equal: list[Record]) -> str:
    rows = []
    for script in dict.fromkeys(record["script"] for record in equal if has_peer(record)):
        ours = [record for record in equal if record["script"] == script and record["cell"].startswith("ours")]
        theirs = [record for record in equal if record["script"] == script and record["cell"].startswith("peer")]
        if not (ours and theirs):
            continue
        means = [geometric_mean(map(compute_ratio, records)) for records in (theirs, ours, ours + theirs)]
        worst = min(map(compute_ratio, ours + theirs))
        against_sb3 = geometric_mean(compute_ratio(r, "sb3") for r in ours + theirs)
        rows.append([f"{script}.py", str(len(ours + theirs)), *(f"{x:.2f}" for x in (*means, worst, against_sb3))])
    return format_table(["", "cells", "peer's settings", "our settings", "all", "worst", "against SB3 alone"], rows)


def format_throughputs(records: list[Record], limits: dict[str, float]) -> str:
    rows = []
    for record in records:
        rates = [f"{compute_rate(record, name):.0f}" if name in record["rounds"][0] else "" for name in LIBRARIES]
        limit_fraction = (
            f"{compute_rate(record, 'ours') / limits[record['env_id']]:.0%}" if record["env_id"] in limits else ""
        )
        ratio = f"{compute_ratio(record):.2f}" if has_peer(record) else ""
        rows.append([f"{record['script']}.py", record["env_id"], record["cell"], *rates, ratio, limit_fraction])
    return format_table(["", "environment", "settings, environments", *LIBRARIES.values(), "ratio", "of limit"], rows)


def format_overheads(records: list[Record]) -> str:
    columns = ["start_seconds", "resume_seconds", "evaluation_steps_per_second", "megabytes"]
    names = LIBRARIES | {"sb3, our settings": "SB3, our settings"}
    rows = [
        [f"{record['script']}.py", names[library], *(str(measured.get(column, "")) for column in columns)]
        for record in records
        for library, measured in record["libraries"].items()
    ]
    return format_table(["", "library", "start-up, s", "resume, s", "evaluation, steps/s", "peak memory, MB"], rows)


def format_tables(records: list[Record]) -> str:
    def select_cells(*prefixes: str) -> list[Record]:
        return [record for record in records if record["cell"].startswith(prefixes)]

    limits = {record["env_id"]: record["steps_per_second"] for record in select_cells("limit")}
    machines = "; ".join(sorted({record["machine"] for record in records}))
    libraries = ", ".join(f"{name} {version}" for name, version in records[0]["versions"].items())
    sections = {
        "Equal settings: geometric mean of the ratios to the faster peer": format_summary(select_cells("ours", "peer")),
        "Defaults against defaults, in steps per second": format_throughputs(select_cells("defaults"), limits),
        "Environments that nothing was tuned on": format_throughputs(select_cells("held out"), limits),
        "Start-up, resume, evaluation and memory on Walker2d-v4": format_overheads(select_cells("overheads")),
        "The limit": format_table(["environment", "steps per second"], [[e, str(s)] for e, s in limits.items()]),
        "Every cell, in steps per second": format_throughputs(select_cells("ours", "peer"), limits),
    }
    header = "# Speed tables\n\nWritten by `python benchmarks/speed.py`; [speed.md](speed.md) gives the method.\n"
    header += f"Measured on {machines}, with {libraries}.\n"
    return header + "".join(f"\n## {title}\n\n{text}" for title, text in sections.items() if text.count("\n") > 2)
