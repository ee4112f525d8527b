"""report.html: one self-contained page of plots for a run, a sweep or a benchmark.

`series` reduces a run's files to points, `plots` draws them with Matplotlib, and `page` puts the
figures into HTML. `comparison` does the same for the runs of a sweep. A *part* is a piece of HTML.
"""

from pathlib import Path
from typing import Any

from hetps._formats.job import Job


def render_run(folder: Path, job: Job, summary: dict[str, Any]) -> str:
    """The report of one run."""
    from hetps._report import page  # Matplotlib is slow to import.

    return page.render(folder, job, summary)
