"""`hetps bench links`: the order of its measurements, and its verdict."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from hetps._bench import links

from support import FORMATS


@given(st.lists(st.sampled_from("abcde"), min_size=2, max_size=12))
def test_links_are_all_timed_and_never_two_at_once_on_one_wire(hosts):
    schedule = links.rounds(hosts)
    pairs = sorted(pair for pairs in schedule for pair in pairs)
    assert pairs == [(a, b) for a in range(len(hosts)) for b in range(a + 1, len(hosts))]
    for pairs in schedule:
        ranks = [rank for pair in pairs for rank in pair]
        wires = [hosts[rank] for a, b in pairs if hosts[a] != hosts[b] for rank in (a, b)]
        assert (len(ranks), len(wires)) == (len(set(ranks)), len(set(wires)))


def verdict(hosts, is_slow):
    def link(a, b):
        speed = 0.1 if is_slow(a, b) else 9 if hosts[a] == hosts[b] else 1
        return links.LinkMeasurement((a, b), 1, (speed, speed), 2 * speed)

    every = [link(*pair) for pairs in links.rounds(hosts) for pair in pairs]
    survey = links.LinkSurvey(hosts=hosts, mpi="", versions={}, links=every, all_at_once=1)
    return list(links.blame(survey, links.slow_links(survey)))


def test_the_verdict_names_a_slow_host_or_a_slow_link_and_nothing_else():
    hosts = list("aabbccdd")
    assert verdict(hosts, lambda a, b: False) == []
    (finding,) = verdict(hosts, lambda a, b: (hosts[a] == "c") != (hosts[b] == "c"))
    assert finding.startswith("host c is slow")
    (finding,) = verdict(list("abcdefgh"), lambda a, b: (a, b) == (2, 5))
    assert finding.startswith("the link between rank 2 on c and rank 5 on f")


def test_a_stored_survey_of_links_opens():
    survey = msgspec.json.decode((FORMATS / "links-1.json").read_bytes(), type=links.LinkSurvey)
    assert [link.ranks for link in survey.links] == [(0, 1), (0, 2), (1, 2)]
