"""Writes a study's tables as CSV and Markdown, its figures as SVG, and one page with them all."""

from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from hetps._report import page
from hetps._study.results import Table


def write(folder: Path, title: str, tables: Sequence[Table]) -> Path:
    """Returns the page."""

    def save(name: str, text: str) -> str:
        (folder / name).write_text(text, encoding="utf-8")
        return f'<a href="{name}">{name}</a>'

    def parts() -> Iterator[str]:
        yield f"<h1>{escape(title)}</h1>"
        yield '<p>Each file in <a href="jobs">jobs</a> starts with the command that runs it.</p>'
        for table in tables:
            save(f"{table.name}.md", table.as_markdown())
            data = save(f"{table.name}.csv", table.as_csv())
            yield f"<h2>{escape(table.title)}</h2><p>{data}</p>"
            if table.figure:
                save(f"{table.name}.svg", drawing := page.svg(table.figure()))
                yield drawing
            yield page.table(table.as_text())

    save("report.html", page.page(title, parts()))
    return folder / "report.html"
