"""Searches for candidates: every grouping roughly, and the promising ones with all settings."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from operator import attrgetter

from msgspec.structs import replace

from hetps._costmodel.topology import Topology
from hetps._costmodel.workload import StageWorkload
from hetps._formats.job import Job, WorkerConfig
from hetps._planner import groupings
from hetps._planner.candidate import SEARCH, Candidate
from hetps._planner.fitting import Fit, Fitter
from hetps._planner.groupings import Grouping
from hetps._planner.settings import PipelineSettings, probes, settings_to_try
from hetps._planner.traffic import Traffic
from hetps._sync.strategy import strategy_of

SCORE = attrgetter("score")
Simulate = Callable[[Candidate], Candidate]

_WORK = 1500  # For each phase, times the root of the number of devices: about 1 s for 16.
_MOST_NEIGHBOURS, _OPENED = 400, 12
_STEPS, _HOPELESS = 40, 0.9
_TEMPERATURE = 0.02  # A neighbour that is this much slower is taken one time in e.
_LEAST_WITH_STATE = 4  # Samples in a micro-batch; batch norm's statistics need a few.


class Search:
    """Collects candidates in `found`, scored by formula, and improves on single ones.

    Each phase has a budget that is counted in the fitter's work, not in seconds, so the same job
    and cluster always give the same plan.
    """

    def __init__(self, job: Job, topology: Topology, samples: int, schedules: list[str]) -> None:
        """`samples` are those of a round."""
        self._job, self._topology = job, topology
        self._samples, self._schedules = samples, schedules
        self._fitter, self._traffic = Fitter(topology), Traffic(topology)
        self._splittable = any(topology.profile.graphs())
        self._tried: set[object] = set()
        self._groupings: dict[object, tuple[str, Grouping]] = {}
        self._scores: dict[object, float] = {}
        """For each grouping its best score, or if it has not fitted, minus the bytes short."""
        self.found: list[Candidate] = []
        self.closest: tuple[PipelineSettings, list[Fit]] | None = None
        """Of the attempts that do not fit in memory, the one that lacks least."""

    def run(self, origins: Sequence[str]) -> None:
        """Fills `found` with candidates whose groupings have these origins."""
        speed = self._fitter.speed
        for origin, grouping in groupings.named(self._topology, speed).items():
            if origin in origins:
                self._probe(grouping, origin)
        named = list(self._scores)
        if SEARCH in origins:
            for grouping in groupings.regular(self._topology, speed):
                self._probe(grouping, SEARCH)
        for key in named:
            self._try_all(key)
        limit = self._budget()
        for key in sorted(self._scores, key=self._scores.__getitem__, reverse=True):
            if self._fitter.work < limit or not self.found:
                self._try_all(key)
        if SEARCH in origins and self.found:
            self._climb(self._budget())
        if SEARCH in origins and self._splittable:
            self._split(self._budget())

    def polish(self, candidate: Candidate) -> Candidate:
        """The candidate with the best order of each worker's devices, and finer batch sizes."""
        better = self._candidates(candidate.grouping, candidate.origin, candidate.settings, True)
        alike = (each for each in better if each.servers.local == candidate.servers.local)
        return max([candidate, *alike], key=SCORE)

    def refine(self, start: Candidate, simulate: Simulate, seed: int) -> Iterator[Candidate]:
        """Makes seeded random changes, and yields each candidate that beats all before it.

        As in FlexFlow, this is a Metropolis chain: it sometimes takes a slower neighbour, to get
        past it. It ends early when `simulate` declines a candidate.
        """
        rng, current, best = random.Random(seed), start, start
        for _ in range(_STEPS):
            proposal = self._nearby(current, rng)
            # The formulas are optimistic, so what they reject is not worth a simulation.
            if not proposal or proposal.score < _HOPELESS * current.score:
                continue
            if not (proposal := simulate(proposal)).simulated:
                return
            if math.log(1 - rng.random()) < math.log(proposal.score / current.score) / _TEMPERATURE:
                current = proposal
            if proposal.score > best.score:
                yield (best := proposal)

    def _nearby(self, candidate: Candidate, rng: random.Random) -> Candidate | None:
        """An untried candidate with one change: a device's place, a split or the settings."""
        grouping, settings = candidate.grouping, candidate.settings
        moves = [islice(groupings.neighbours(grouping, self._topology), _MOST_NEIGHBOURS)]
        moves += [islice(groupings.with_splits(grouping), _MOST_NEIGHBOURS)] * self._splittable
        if rng.random() < 1 / 3:
            settings = rng.choice(self._offered(grouping))
        else:
            grouping = rng.choice([*rng.choice(moves)] or [grouping])
        if not self._possible(grouping) or settings not in self._offered(grouping):
            return None
        if (key := ("nearby", self._key(grouping), settings)) in self._tried:
            return None
        self._tried.add(key)
        origin = candidate.origin if grouping == candidate.grouping else SEARCH
        return max(self._candidates(grouping, origin, settings), key=SCORE, default=None)

    def _split(self, limit: float) -> None:
        """Joins stages of the best groupings, or of those that come closest to fitting."""
        opened: set[object] = set()
        while self._fitter.work < limit and len(opened) < _OPENED:
            if not (left := [key for key in self._scores if key not in opened]):
                return
            opened.add(key := max(left, key=self._scores.__getitem__))
            for grouping in groupings.with_splits(self._groupings[key][1]):
                if self._fitter.work < limit:
                    self._probe(grouping, SEARCH)

    def _possible(self, grouping: Grouping) -> bool:
        layers = len(self._topology.profile)
        return len(grouping) <= self._samples and max(map(len, grouping)) <= layers

    def _budget(self) -> float:
        return float(self._fitter.work + _WORK * max(16, len(self._topology.devices)) ** 0.5)

    def _climb(self, limit: float) -> None:
        """Moves single devices for as long as that helps."""
        best = None
        while best is not (best := max(self.found, key=SCORE)) and self._fitter.work < limit:
            for grouping in groupings.neighbours(best.grouping, self._topology):
                self._fitter.work += len(grouping) / 20
                self._probe(grouping, SEARCH, best.settings)
                if self._fitter.work >= limit:
                    break
            self._try_all(self._key(max(self.found, key=SCORE).grouping))

    def _key(self, grouping: Grouping) -> object:
        """The same for groupings that differ only in which of like hosts they use."""
        shapes = Counter(self._fitter.shape(group)[1] for group in grouping)
        return frozenset(shapes.items()), len({s.host for group in grouping for s in group})

    def _offered(self, grouping: Grouping) -> list[PipelineSettings]:
        least = _LEAST_WITH_STATE if any(self._topology.profile.state) else 1
        pieces = self._samples // len(grouping) // least
        return list(settings_to_try(self._job, self._schedules, max(map(len, grouping)), pieces))

    def _probe(self, grouping: Grouping, origin: str, *also: PipelineSettings) -> None:
        """Rates a grouping by trying a few settings, and `also` these."""
        if not self._possible(grouping):
            return
        self._groupings.setdefault(key := self._key(grouping), (origin, grouping))
        offered = self._offered(grouping)
        wanted = [each for each in also if each in offered]
        for settings in wanted + probes(offered, max(map(len, grouping))):
            # Recomputing only slows down what fits without it.
            if not settings.recompute or self._scores.get(key, 0) <= 0:
                self._try(key, settings)

    def _try_all(self, key: object) -> None:
        for settings in self._offered(self._groupings[key][1]):
            self._try(key, settings)

    def _try(self, key: object, settings: PipelineSettings) -> None:
        if (key, settings) in self._tried:
            return
        self._tried.add((key, settings))
        origin, grouping = self._groupings[key]
        for candidate in self._candidates(grouping, origin, settings):
            self.found.append(candidate)
            self._note(key, candidate.score)

    def _note(self, key: object, score: float) -> None:
        self._scores[key] = max(score, self._scores.get(key, score))

    def _candidates(
        self, grouping: Grouping, origin: str, settings: PipelineSettings, thorough: bool = False
    ) -> list[Candidate]:
        """The best with evenly sharded servers, and the best with local ones."""
        deepest = WorkerConfig(("cpu",) * max(map(len, grouping)))
        job = replace(settings.apply(self._job), worker=(deepest,))
        # With servers or without, whichever takes more memory: they are placed later.
        either = (replace(job, sync=replace(job.sync, servers=n)) for n in (0, 1))
        workload = max(map(StageWorkload.of, either), key=attrgetter("copies"))
        self._fitter.work += 10 + len(grouping) / 2
        if not (fits := self._fitter.fit_all(grouping, workload, self._samples, thorough)):
            return []
        if short := sum(fit.short for fit in fits):
            self._note(self._key(grouping), -short)
            if not self.closest or short < sum(fit.short for fit in self.closest[1]):
                self.closest = settings, fits
            return []
        strategy = strategy_of(job)
        staleness = strategy.rule.local_threshold + strategy.rule.wave - 1
        options = [
            Candidate(origin, settings, fits, servers, estimate, staleness)
            for servers, estimate in self._traffic.estimates(job, strategy, fits).items()
        ]
        return list({c.servers.local: c for c in sorted(options, key=SCORE)}.values())
