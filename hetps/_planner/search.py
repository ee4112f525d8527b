"""Ranks candidates by formula: every grouping roughly, and the promising ones in full."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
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
from hetps._planner.settings import PipelineSettings, all_settings, probes
from hetps._planner.traffic import Traffic
from hetps._sync.strategy import strategy_of

MERIT = attrgetter("merit")

_WORK = 1500  # For each phase, times the root of the number of devices: about 1 s for 16.
_MOST_NEIGHBOURS, _OPENED = 400, 12
_LEAST_WITH_STATE = 4  # Samples in a micro-batch; batch norm's statistics need a few.


class Search:
    def __init__(
        self, job: Job, topology: Topology, samples: int, schedules: Sequence[str]
    ) -> None:
        """`samples` are those of a round."""
        self._job, self._topology, self._samples, self._schedules = (
            job,
            topology,
            samples,
            schedules,
        )
        self._fitter, self._traffic = Fitter(topology), Traffic(topology)
        self._splittable = any(topology.profile.graphs())
        self._tried: set[object] = set()
        self._groupings: dict[object, tuple[str, Grouping]] = {}
        self._scores: dict[object, float] = {}
        """For each grouping its best merit, or if it has not fitted, minus the bytes short."""
        self.found: list[Candidate] = []
        self.closest: tuple[PipelineSettings, list[Fit]] | None = None
        """Of those that do not fit in memory."""

    def run(self, origins: Sequence[str]) -> None:
        speed = self._fitter.speed
        for origin, grouping in groupings.named(self._topology, speed).items():
            if origin in origins:
                self._probe(grouping, origin)
        named = list(self._scores)
        if SEARCH in origins:
            for grouping in groupings.regular(self._topology, speed):
                self._probe(grouping, SEARCH)
        for key in named:
            self._try_all_settings(key)
        limit = self._budget()
        for key in sorted(self._scores, key=self._scores.__getitem__, reverse=True):
            if self._fitter.work < limit or not self.found:
                self._try_all_settings(key)
        if SEARCH in origins and self.found:
            self._climb(self._budget())
        if SEARCH in origins and self._splittable:
            self._split(self._budget())

    def polish(self, candidate: Candidate) -> Candidate:
        """With the best order of each worker's devices, and finer batch sizes."""
        better = self._candidates(candidate.grouping, candidate.origin, candidate.settings, True)
        return max(
            [candidate, *(c for c in better if c.servers.local == candidate.servers.local)],
            key=MERIT,
        )

    def nearby(self, candidate: Candidate, dice: random.Random) -> Candidate | None:
        """With one thing changed: a device's place, a split, or the style."""
        grouping, settings = candidate.grouping, candidate.settings
        moves = [islice(groupings.neighbours(grouping, self._topology), _MOST_NEIGHBOURS)]
        moves += [islice(groupings.with_splits(grouping), _MOST_NEIGHBOURS)] * self._splittable
        if dice.random() < 1 / 3:
            settings = dice.choice(self._all_settings(grouping))
        else:
            grouping = dice.choice([*dice.choice(moves)] or [grouping])
        if not self._possible(grouping) or settings not in self._all_settings(grouping):
            return None
        if (key := ("nearby", self._key(grouping), settings)) in self._tried:
            return None
        self._tried.add(key)
        origin = candidate.origin if grouping == candidate.grouping else SEARCH
        return max(self._candidates(grouping, origin, settings), key=MERIT, default=None)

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
        return len(grouping) <= self._samples and max(map(len, grouping)) <= len(
            self._topology.profile
        )

    def _budget(self) -> float:
        return float(self._fitter.work + _WORK * max(16, len(self._topology.devices)) ** 0.5)

    def _climb(self, limit: float) -> None:
        """Moves single devices for as long as that helps."""
        best = None
        while best is not (best := max(self.found, key=MERIT)) and self._fitter.work < limit:
            for grouping in groupings.neighbours(best.grouping, self._topology):
                self._fitter.work += len(grouping) / 20
                self._probe(grouping, SEARCH, best.settings)
                if self._fitter.work >= limit:
                    break
            self._try_all_settings(self._key(max(self.found, key=MERIT).grouping))

    def _key(self, grouping: Grouping) -> object:
        """The same for groupings that differ only in which of like hosts they use."""
        shapes = Counter(self._fitter.shape(team)[1] for team in grouping)
        return frozenset(shapes.items()), len(
            {placement.host for team in grouping for placement in team}
        )

    def _all_settings(self, grouping: Grouping) -> list[PipelineSettings]:
        least = _LEAST_WITH_STATE if any(self._topology.profile.state) else 1
        pieces = self._samples // len(grouping) // least
        return list(all_settings(self._job, self._schedules, max(map(len, grouping)), pieces))

    def _probe(self, grouping: Grouping, origin: str, *also: PipelineSettings) -> None:
        if not self._possible(grouping):
            return
        self._groupings.setdefault(key := self._key(grouping), (origin, grouping))
        offered = self._all_settings(grouping)
        for settings in [each for each in also if each in offered] + probes(
            offered, max(map(len, grouping))
        ):
            # Recomputing only slows down what fits without it.
            if not settings.recompute or self._scores.get(key, 0) <= 0:
                self._try(key, settings)

    def _try_all_settings(self, key: object) -> None:
        for settings in self._all_settings(self._groupings[key][1]):
            self._try(key, settings)

    def _try(self, key: object, settings: PipelineSettings) -> None:
        if (key, settings) in self._tried:
            return
        self._tried.add((key, settings))
        origin, grouping = self._groupings[key]
        found = self._candidates(grouping, origin, settings)
        self.found += found
        self._note(key, map(MERIT, found))

    def _note(self, key: object, scores: Iterable[float]) -> None:
        for score in scores:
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
            self._note(self._key(grouping), [-short])
            if not self.closest or short < sum(fit.short for fit in self.closest[1]):
                self.closest = settings, fits
            return []
        staleness = strategy_of(job).rule.local_threshold + strategy_of(job).rule.wave - 1
        options = [
            Candidate(origin, settings, fits, servers, estimate, staleness)
            for servers, estimate in self._traffic.estimates(job, fits)
        ]
        return list({c.servers.local: c for c in sorted(options, key=MERIT)}.values())
