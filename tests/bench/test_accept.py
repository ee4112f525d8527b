"""`hetps bench accept`, and `hetps doctor` on several ranks."""

import json

import pytest

from hetps._bench import inventory
from hetps._cli import main

from support import FORMATS, hetps, on_startup

QUICK = ["-e", "2K"]
STORED = FORMATS / "accept-1.json"
RANK_1 = 'import os\nif "1" in map(os.environ.get, ("PMI_RANK", "OMPI_COMM_WORLD_RANK")):\n'


@pytest.mark.launches
@pytest.mark.reports
def test_a_healthy_machine_is_accepted(tmp_path):
    words = ["--expect=1kbit", "--minutes=0.002", "--out", tmp_path / "a"]
    result = hetps("bench", "accept", *QUICK, *words)
    assert result.returncode == 0, result.stderr
    saved = json.loads((tmp_path / "a/accept.json").read_text())
    assert (saved["verdict"], saved["suspect_ranks"], saved["soak"]["wrong"]) == ("ok", [], [0, 0])
    assert saved["soak"]["median_us"] <= saved["soak"]["p99_us"] <= saved["soak"]["worst_us"]
    assert "<svg" in (tmp_path / "a/report.html").read_text()
    assert main(["bench", "accept", "--out", str(tmp_path / "a")]) == 2


@pytest.mark.launches
@pytest.mark.reports
def test_one_wrong_call_a_late_rank_and_a_missed_baseline_are_each_reported(tmp_path):
    (tmp_path / "fault.py").write_text("""
import itertools, time
from hetps._bench import soak
class Faulty(soak.Workload):
    calls = itertools.count()
    def reset(self):
        time.sleep(0.05 * self.rank)
        super().reset()
    def count_wrong(self):
        self.out[0] += self.rank == 1 and next(self.calls) == 5
        return super().count_wrong()
soak.Workload = Faulty
""")
    before = json.loads(STORED.read_text())
    before["links"] |= {"hosts": ["a", "a"], "links": before["links"]["links"][:1]}
    before["links"]["links"][0]["one_way"] = [1e6, 1e6]
    (tmp_path / "before.json").write_text(json.dumps(before))
    words = ["--minutes=0.001", "--load=fault.py", "--baseline=before.json"]
    result = hetps("bench", "accept", *QUICK, *words, cwd=tmp_path)
    saved = json.loads((tmp_path / "runs/accept/accept.json").read_text())
    assert (result.returncode, saved["verdict"], saved["suspect_ranks"]) == (1, "failed", [1])
    assert (saved["soak"]["wrong"], saved["soak"]["last_rank"]) == ([0, 1], 1)
    assert "# Fault: the median link within a host is" in result.stdout


@pytest.mark.launches
def test_a_baseline_of_another_layout_is_refused(tmp_path):
    result = hetps("bench", "accept", "--baseline", STORED, cwd=tmp_path)
    assert result.returncode == 2
    assert "had 4 CPU ranks on 4 hosts, not 2 CPU ranks on 1 host" in result.stderr


@pytest.mark.launches
def test_doctor_says_how_the_ranks_differ(tmp_path):
    env = on_startup(tmp_path, RANK_1 + '    os.environ["NCCL_DEBUG"] = "INFO"\n')
    result = hetps("doctor", ranks=2, env=env)
    assert (result.returncode, result.stdout.count(" differs: ")) == (0, 1)
    assert "NCCL_DEBUG differs: " in result.stdout


def test_the_odd_host_is_named_first():
    found = inventory.tally("abc", [{"x": "1", "y": "1"}, {"x": "1"}, {"x": "1", "y": "1"}])
    assert [*inventory.differences(found)] == ["y differs: none on b; 1 on a, c"]


@pytest.mark.reports
def test_a_stored_result_is_a_baseline_and_its_names_stay_text(tmp_path, capsys):
    later = json.loads(STORED.read_text().replace("host2", "<b>$x"))
    later["bisection"] /= 2
    (path := tmp_path / "later.json").write_text(json.dumps(later))
    assert main(["compare", str(STORED), str(path), "--tolerance=50"]) == 1
    assert "worse than A in 1 figure" in capsys.readouterr().err
    words = [path, FORMATS / "links-1.json", "--out", tmp_path / "page.html"]
    assert main(["report", *map(str, words)]) == 0
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<h2>Links"), "<b>$x" in page, "&lt;b&gt;$x" in page) == (2, False, True)
