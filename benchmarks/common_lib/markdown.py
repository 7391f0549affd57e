"""Markdown output."""

from pathlib import Path


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(entry.replace("|", r"\|") for entry in line) + " |\n" for line in lines)


def write_page(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")
    print(text)
