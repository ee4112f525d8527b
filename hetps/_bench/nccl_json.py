"""The JSON that nccl-tests writes with -J, in version 3 of its format."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from hetps._bench.results import BenchmarkResults, Microseconds, Row, Timing, Whole

_VERSION = 3


def encode(
    results: BenchmarkResults,
    name: str,
    processes: Sequence[int],
    config: Mapping[str, Any],
    opening: Mapping[str, Any],
) -> dict[str, Any]:
    """One implementation's results. `opening` has the times, the arguments and the variables."""

    def timed(row: Row, timing: Timing) -> dict[str, Any]:
        time = {"cpu_time" if results.is_cputime else "time": timing.time_us}
        rates = {"alg_bw": row.algbw(timing), "bus_bw": results.busbw(row, timing)}
        return time | rates | {"nwrong": timing.wrong}

    def entry(row: Row) -> dict[str, Any]:
        labels = {"size": row.size, "count": row.count, "type": row.type, "redop": row.op or "none"}
        found: dict[str, Any] = labels | {"root": f"{row.root:>6}"}
        for place, timing in zip(("out_of_place", "in_place"), row.timings, strict=False):
            found[place] = timed(row, timing)
            found |= {f"{place}_per_iter": timing.each_call} if timing.each_call else {}
        return found | {"actual_iterations": row.out_of_place.iterations, "experiment_name": ""}

    places = zip(processes, results.hosts, results.devices, strict=True)
    devices = [
        {"rank": rank, "group": 0, "pid": process, "hostname": host}
        | {"device": results.hosts[:rank].count(host), "device_hex": "", "device_info": device}
        for rank, (process, host, device) in enumerate(places)
    ]
    wrong = results.count_wrong(name)
    return {
        "version": _VERSION,
        **opening,
        "config": {**config, "devices": devices},
        "results": [*map(entry, results.implementations[name])],
        "out_of_bounds": {"count": wrong, "okay": not wrong},
        "average_bus_bandwidth": {"bandwidth": results.average_busbw(name), "okay": "unchecked"},
        "errors": [],
    }


class _Timed(msgspec.Struct):
    time: Microseconds | None = None
    cpu_time: Microseconds | None = None
    nwrong: Whole | None = None

    def timing(self) -> Timing:
        if not (time := self.time or self.cpu_time):
            raise msgspec.ValidationError("a result has no `time`")
        return Timing(time, wrong=self.nwrong)


class _Entry(msgspec.Struct):
    size: Whole
    count: Whole
    type: str
    redop: str
    root: str
    out_of_place: _Timed
    in_place: _Timed


class _Config(msgspec.Struct):
    devices: list[msgspec.Raw] = []


class _File(msgspec.Struct):
    results: list[_Entry]
    config: _Config
    out_of_bounds: msgspec.Raw = msgspec.Raw()


def decode(text: str, table: str) -> BenchmarkResults:
    """The file does not say which collective it timed."""
    file, rows = msgspec.json.decode(text, type=_File, strict=False), []
    for each in (each for each in file.results if each.size):
        timings = each.out_of_place.timing(), each.in_place.timing()
        op, root = each.redop.strip().removeprefix("none"), each.root.strip()
        labels = each.size, each.count, each.type, op or None
        rows.append(Row(*labels, int(root) if root.isdecimal() else -1, *timings))
    return BenchmarkResults(
        collective=None,
        ranks=len(file.config.devices) or None,
        implementations={table: rows},
        is_cputime=any(each.out_of_place.cpu_time for each in file.results),
        is_cut_off=not file.out_of_bounds,
    )
