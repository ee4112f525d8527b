"""Cluster files: one clear message for each mistake."""

import pytest

from hetps._cli import main

from support import WIRE, write_cluster, write_job


def host(name, **keys):
    return {"name": name, "devices": ["fast"], "inside": WIRE, "network": WIRE, **keys}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"host": [host("a"), host("b", network=None)]}, "the link between b and a is missing"),
        ({"host": [host("a", inside=None)]}, "host a lacks the link between its ranks"),
        ({"host": [host("a", inside=WIRE | {"bandwidth": "9 GX/s"})]}, "unit 'GX/s' is unknown"),
        ({"host": [host("a", inside=WIRE | {"bandwidth": "9 gb/s"})]}, "may be bits or bytes"),
        ({"host": [host("a", inside=WIRE | {"bandwidth": "0 GB/s"})]}, "out of range"),
        ({"host": [host("a", inside=WIRE | {"bandwidth": "1,5 GB/s"})]}, "not a number with"),
        ({"host": [host("a", inside=WIRE | {"latency": 5})]}, "host[0].inside.latency: '5' is not"),
        ({"host": [host("a", devices=["fsat"])]}, "Did you mean 'fast'?"),
        ({"host": [host("a", devices=[])]}, "no host has a device"),
        ({"host": [host("a", count=2), host("a-2")]}, "more than one host a-2"),
        ({"host": [host("a", count=60_000, devices=["fast"] * 2)]}, "over 65,536 devices"),
        ({"host": [host("a", constraint="x\nrm y")]}, "host[0].constraint must be"),
        ({"host": [host("a", partition="x --mem=1")]}, "host[0].partition must be"),
        ({"host": [host("a\n")]}, "host[0].name must be"),
        ({"kind": [{"name": "fast", "device": "cpu", "gres": "gpu\n"}]}, "kind[0].gres must be"),
        ({"host": [host("a", flops="1 TFLOPS")]}, "It belongs under [[kind]]"),
        ({"host": host("a")}, "write [[host]] with double brackets"),
        ({"link": [WIRE | {"between": ["a", "c"]}]}, "unknown host 'c'"),
        ({"kind": [{"name": "fast", "device": "cpu"}]}, "kind fast has no speed"),
        ({"format": 2}, "from a later hetps"),
    ],
)
@pytest.mark.parametrize("command", [["plan"], ["train", "--simulate"], ["sweep"]])
def test_a_faulty_cluster_is_refused_before_anything_runs(
    tmp_path, capsys, command, tables, message
):
    job, cluster = write_job(tmp_path), write_cluster(tmp_path, **tables)
    assert main([*command, str(job), "--cluster", str(cluster), "--out", str(tmp_path / "o")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "o").exists()
