"""`hetps bench links`: the order of its measurements, and its verdict."""

import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetps._bench import links
from hetps._bench.findings import suspect_ranks, verdict
from hetps._cli import main

from support import FORMATS, ROOT

Network = runpy.run_path(str(ROOT / "benchmarks/networks.py"))["Network"]


@given(st.lists(st.sampled_from("abcde"), min_size=2, max_size=12))
def test_links_are_all_timed_and_never_two_at_once_on_one_wire(hosts):
    schedule = links.rounds(hosts)
    pairs = sorted(pair for pairs in schedule for pair in pairs)
    assert pairs == [(a, b) for a in range(len(hosts)) for b in range(a + 1, len(hosts))]
    for pairs in schedule:
        ranks = [rank for pair in pairs for rank in pair]
        wires = [hosts[rank] for a, b in pairs if hosts[a] != hosts[b] for rank in (a, b)]
        assert (len(ranks), len(wires)) == (len(set(ranks)), len(set(wires)))


@given(st.lists(st.sampled_from("abcde"), min_size=2, max_size=12))
def test_rails_reach_every_two_hosts_and_every_rank(hosts):
    pairs = [pair for each in links.rail_rounds(hosts) for pair in each]
    assert len(pairs) == len({*pairs})
    assert {rank for pair in pairs for rank in pair} == {*range(len(hosts))}
    joined = {frozenset(hosts[rank] for rank in pair) for pair in pairs}
    assert joined >= {frozenset((a, b)) for a in hosts for b in hosts if a != b}


def test_the_rounds_grow_as_the_hosts_do():
    assert len(links.rail_rounds([str(n) for n in range(64)] * 2)) <= 1 + 2 * 64


@given(st.integers(4, 12), st.integers(1, 2), st.integers(0, 99), st.data())
def test_slow_hosts_and_directions_are_named_and_no_others(hosts, ranks, seed, data):
    slow = data.draw(st.sets(st.integers(0, hosts - 1), max_size=hosts // 2))
    network = Network(hosts, ranks, seed=seed)
    for host in slow:
        for way in data.draw(st.sampled_from([["out"], ["in"], ["out", "in"]])):
            network.capacity[way, host] *= data.draw(st.sampled_from([0.1, 0.4]))
    findings = network.survey().findings
    assert {rank // ranks for rank in suspect_ranks(findings)} == slow
    assert verdict(findings) == ("failed" if slow else "ok")


def faults(network, expected=None):
    findings = network.survey(expected).findings
    return [each.text.partition(":")[0] for each in findings if each.kind != "note"]


@pytest.mark.parametrize(
    ("links", "found"),
    [
        ([("out", 2)], "host node2 sends slowly"),
        ([("in", 2)], "host node2 receives slowly"),
        ([(3, 7)], "the link from rank 3 on node1 to rank 7 on node3 is slow"),
        ([("rank", 5)], "rank 5 on node2 sends and receives slowly"),
        ([(2, 3), (3, 2)], "the link between rank 2 on node1 and rank 3 on node1 is slow"),
    ],
)
def test_the_least_that_explains_it_is_blamed(links, found):
    network = Network(4, 2)
    for link in links:
        network.capacity[link] = 1.0
    assert faults(network) == [found]


@pytest.mark.parametrize(("usual", "thin"), [(8, 0.3), (8, 2), (4, 1)])
def test_a_thin_uplink_is_found_even_if_one_host_cannot_fill_it(usual, thin):
    network = Network(48, rack=8, oversubscription=8 / usual)
    assert faults(network) == []
    network.capacity["up", 3] = network.capacity["down", 3] = thin * network.RATE
    assert suspect_ranks(network.survey().findings) == [*range(24, 32)]


def test_oversubscribed_racks_hide_no_fault_between_them():
    network = Network(48, rack=8, oversubscription=2)
    network.capacity[0, 20] = 0.05
    assert faults(network) == ["the link from rank 0 on node0 to rank 20 on node20 is slow"]
    network.capacity |= {(0, other): 0.05 for other in range(8, 48)}
    assert faults(network) == ["host node0 sends slowly"]


def test_one_fair_link_does_not_excuse_a_host():
    network = Network(6, disturbed=0)
    network.capacity |= {(0, 1): 0.7 * network.RATE} | {(0, other): 0.1 for other in range(2, 6)}
    assert suspect_ranks(network.survey().findings) == [0]


def test_what_cannot_be_judged_is_said():
    assert verdict(Network(2).survey().findings) == "unsure"
    assert verdict(Network(2).survey(expected=1).findings) == "ok"
    assert faults(Network(4), expected=99) == ["every link between hosts is slow"]
    network = Network(4, disturbed=0)
    network.capacity["out", 1] *= 0.67
    assert verdict(network.survey().findings) == "unsure"


def test_a_stored_survey_of_links_opens(tmp_path, capsys):
    stored = str(FORMATS / "links-1.json")
    assert main(["compare", stored, stored, "--tolerance=0"]) == 0
    assert "the median link within a host" in capsys.readouterr().out
