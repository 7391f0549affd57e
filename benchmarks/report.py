"""Turn a sweep's results into Markdown tables and pictures.

python benchmarks/report.py results --out report
"""

from pathlib import Path

import tyro

from common_lib.markdown import write_page
from common_lib.records import Record, load_records
from report_lib.cells import format_score_table, get_variant_label, group_into_cells
from report_lib.plots import plot_curves
from report_lib.screen import group_screens, report_screen
from report_lib.summary import format_summary, plot_summary


def write_grid_report(runs: list[Record], out: Path, reach: float | None) -> None:
    cells = group_into_cells(runs, get_variant_label)
    write_page(out / "table.md", format_score_table(cells, reach))
    for axis in ("steps", "seconds"):
        plot_curves(cells, axis).savefig(out / f"{axis}.png")
    if len({row for row, _ in cells}) > 1:
        write_page(out / "summary.md", format_summary(cells))
        if figure := plot_summary(cells):
            figure.savefig(out / "summary.png")


def write_screen_reports(runs: list[Record], out: Path) -> None:
    for number, cells in enumerate(group_screens(runs), 1):
        name = "effects" if number == 1 else f"effects-{number}"
        text, figure = report_screen(cells)
        write_page(out / f"{name}.md", text)
        figure.savefig(out / f"{name}.png")


def main(paths: tuple[Path, ...], /, out: Path = Path("report"), reach: float | None = None) -> None:
    """Write table.md, steps.png, seconds.png, summary.md and summary.png; for a screen, effects.md and effects.png.

    Args:
        paths: directories that sweep.py was given as --out, or JSON Lines files of runs
        out: directory for the report
        reach: a return; the table then says how many runs reached it, and how soon
    """
    runs_by_path = {path: load_records(path) for path in paths}
    if empty := [str(path) for path, runs in runs_by_path.items() if not runs] if paths else ["(none given)"]:
        raise SystemExit(f"No results in {', '.join(empty)}")
    runs = [run for path_runs in runs_by_path.values() for run in path_runs]
    out.mkdir(parents=True, exist_ok=True)
    if grid_runs := [run for run in runs if "screen" not in run]:
        write_grid_report(grid_runs, out, reach)
    write_screen_reports([run for run in runs if "screen" in run], out)


if __name__ == "__main__":
    tyro.cli(main)
