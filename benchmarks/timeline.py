"""Draws the README's picture from a real run with emulated device speeds.

python benchmarks/timeline.py docs/images/timeline.svg
"""

import sys
import tempfile
from pathlib import Path

from hetps._cli import main
from hetps._cli.init import TEMPLATES
from hetps._report import page, plots, series

SETTINGS = ["train.steps=60", "train.eval_every=60", "worker.0.slowdown=20", "worker.1.slowdown=40"]

with tempfile.TemporaryDirectory() as folder:
    flags = [f"--set={setting}" for setting in SETTINGS]
    if main(["train", str(TEMPLATES["digits"]), "--out", folder, *flags]):
        raise SystemExit("the run failed")
    figure = plots.pipeline(series.timeline(Path(folder), range(21, 29)))
    Path(sys.argv[1]).write_text(page.svg(figure))
