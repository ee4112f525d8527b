"""A simulated network of racks, on which the survey of links and its diagnosis run unchanged."""

import random
from collections import Counter

from hetps._bench.diagnosis import diagnose
from hetps._bench.links import LinkMeasurement, LinkSurvey, best_rate, rail_rounds


class Network:
    """Flows share each link equally. `capacity` has the links' GB/s, to be changed for a fault.

    Every measurement is up to 5% slow. In the survey, a share `disturbed` are 3 times slower.
    """

    RATE, INSIDE, LATENCY = 12.5, 50.0, 5e-6

    def __init__(self, hosts, ranks=1, rack=16, oversubscription=1, disturbed=0.03, seed=0):
        self.hosts = [f"node{n}" for n in range(hosts) for _ in range(ranks)]
        self._ranks, self._rack, self._disturbed = ranks, rack, disturbed
        self._random, self.seconds = random.Random(seed), 0.0
        self.capacity = {(way, n): self.RATE for way in ("out", "in") for n in range(hosts)}
        uplink = rack * self.RATE / oversubscription
        self.capacity |= {(way, n): uplink for way in ("up", "down") for n in range(hosts)}

    def _path(self, flow):
        a, b = (rank // self._ranks for rank in flow)
        links = [("out", a), ("in", b), *(("rank", rank) for rank in flow)] * (a != b)
        racks = [("up", a // self._rack), ("down", b // self._rack)]
        return [flow, *links, *racks * (a // self._rack != b // self._rack)]

    def measure(self, flows, disturbed=0):
        """The flows' GB/s. The clock goes on until the slowest has been measured."""
        load, spent = Counter(link for flow in flows for link in self._path(flow)), Counter()

        def measured(flow):
            rate = min(self.capacity.get(n, self.INSIDE) / load[n] for n in self._path(flow))
            rate *= self._random.uniform(0.95, 1) / (3 if self._random.random() < disturbed else 1)

            def seconds_for(size):
                spent[flow] += (seconds := self.LATENCY + size / rate / 1e9) + 4 * self.LATENCY
                return seconds

            return best_rate(seconds_for)

        rates = [*map(measured, flows)]
        self.seconds += max(spent.values())
        return rates

    def survey(self, expected=None):
        links = []
        for pairs in filter(None, rail_rounds(self.hosts)):
            back = [pair[::-1] for pair in pairs]
            ways = (self.measure(each, self._disturbed) for each in (pairs, back, pairs + back))
            for pair, there, here, both in zip(pairs, *ways, strict=False):
                links.append(LinkMeasurement(pair, 1e6 * self.LATENCY, (there, here), 2 * both))
            self.seconds += 100 * self.LATENCY  # The ping-pongs.
        result = LinkSurvey(
            hosts=self.hosts, mpi="simulated", versions={}, links=links, all_at_once=0
        )
        result.findings = diagnose(result, self.measure, expected)
        return result
