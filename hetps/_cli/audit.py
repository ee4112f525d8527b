"""Check a run against its staleness bounds."""

import argparse
import json
import sys
from pathlib import Path

from hetps._audit import history
from hetps._audit.folder import audit
from hetps._cli import options
from hetps._core.errors import HetpsError, count

_PROBLEMS_SHOWN = 5


def add(parser: options.Parser) -> None:
    parser.option("folder", "DIR", Path, "the run's folder")
    parser.switch("--versions", "print what each minibatch saw, as JSON Lines")
    parser.switch("--replay", "recompute the run serially, and compare the weights")


def run(args: argparse.Namespace) -> int:
    attempts = history.load(args.folder)
    findings = audit(args.folder, attempts, args.replay)
    if args.versions:
        sys.stdout.writelines(f"{json.dumps(v)}\n" for each in attempts for v in each.versions())
    for finding in findings:
        if finding.passed and not args.versions:
            print(f"ok      {finding.topic}: {finding.claim}")
        elif not finding.passed:
            heading = f"FAILED  {finding.topic}: {count(len(finding.problems), 'violation')}"
            stream = sys.stderr if args.versions else sys.stdout
            print(heading, *finding.problems[:_PROBLEMS_SHOWN], sep="\n        ", file=stream)
    if failed := [finding.topic for finding in findings if not finding.passed]:
        sys.stdout.flush()
        raise HetpsError(f"audit failed: {', '.join(failed)}")
    if not args.versions:
        print("audit passed")
    return 0
