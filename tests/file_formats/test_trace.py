"""Trace files."""

import json

from support import simulated


def test_the_trace_is_in_the_chrome_format(tmp_path):
    events = json.loads((simulated(tmp_path).folder / "trace.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["ph"] == "M"][-2:] == [
        "worker 1 stage 1",
        "server 0",
    ]
    for rank in range(4):
        mine = [e for e in events if e["pid"] == rank and e["name"] == "backward"]
        assert [e["args"]["minibatch"] for e in mine] == list(range(1, 13))
        assert all(e["dur"] > 0 for e in mine)
