"""Copies the studies' tables and figures into the manual.

python tools/study_tables.py runs/hetpipe runs/staleness [real=runs/on-test-hosts]

A page takes the table NAME between the lines <!-- NAME --> and <!-- end -->. With PREFIX= before a
folder, its tables are called PREFIX-NAME.
"""

import re
import shutil
import sys
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"

files = {}
for argument in sys.argv[1:]:
    prefix, _, folder = argument.rpartition("=")
    files |= {f"{prefix}-" * bool(prefix) + path.name: path for path in Path(folder).glob("*.*")}


def filled(match):
    table = files.get(f"{match[1]}.md")
    return f"<!-- {match[1]} -->\n{table.read_text()}\n<!-- end -->" if table else match[0]


for page in DOCS.glob("*/*.md"):
    page.write_text(
        re.sub(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", filled, page.read_text(), flags=re.S)
    )
    for name in files.keys() & re.findall(r"images/([\w-]+\.svg)", page.read_text()):
        shutil.copyfile(files[name], DOCS / "images" / name)
