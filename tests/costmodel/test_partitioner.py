"""The partitioner against brute force."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetps._core.units import Bytes, Flops, Rate, Seconds
from hetps._costmodel.partitioner import balanced
from hetps._costmodel.pipeline import PipelineCostModel
from hetps._costmodel.topology import Topology
from hetps._costmodel.workload import StageWorkload
from hetps._formats.cluster import Cluster, DeviceKind, Host, LinkSpeed
from hetps._model.costs import LayerCost, ModelProfile
from hetps._pipeline.registry import SCHEDULES
from hetps._pipeline.schedule import Pipeline
from hetps._planner.fitting import Fitter
from hetps._train import job_file
from hetps._train.prepare import prepare

from support import worker, write_job

SEEDS = st.integers(0, 10**9)


def every_way(layers, stages):
    for cuts in itertools.combinations(range(1, layers), stages - 1):
        yield cuts, list(enumerate(itertools.pairwise([0, *cuts, layers])))


@settings(max_examples=400)
@given(SEEDS)
def test_any_costs_are_cut_as_brute_force_cuts_them(seed):
    random = np.random.default_rng(seed)
    layers = random.integers(1, 9)
    stages = random.integers(1, layers + 1)
    costs = random.choice([*range(8), math.inf], (stages, layers + 1, layers + 1))
    costs[:, *np.tril_indices(layers + 1)] = math.inf
    merits = {}
    for cuts, parts in every_way(layers, stages):
        each = [costs[stage, first, stop] for stage, (first, stop) in parts]
        merits[cuts] = max(each), sum(cost**2 for cost in each)
    best, found = min(merits.values()), balanced(lambda *at: costs[at], stages, np.ones(layers + 1))
    assert found is None if math.isinf(best[0]) else merits[found.cuts] == best


def random_topology(random):
    layers = random.integers(4, 8)
    operations, kept, leaving, weights = random.integers(1, 1000, (4, layers))
    sizes = [
        LayerCost(1e5 * o, 0, 0, k, 0, v) for o, k, v in zip(operations, kept, leaving, strict=True)
    ]
    kinds = tuple(
        DeviceKind(
            f"k{n}",
            "cpu",
            Flops(random.uniform(1e9, 9e9)),
            1,
            Bytes(random.uniform(1e4, 6e4)),
            Rate(1e30),
            Seconds(0),
        )
        for n in range(random.integers(1, 5))
    )
    wires = [LinkSpeed(Rate(random.uniform(1e3, 1e5)), Seconds(0)) for _ in kinds]
    hosts = (Host(k.name, devices=(k.name,), network=w) for k, w in zip(kinds, wires, strict=True))
    profile = ModelProfile([""] * layers, sizes, weights, [0] * layers, 10)
    return Topology(Cluster(kind=kinds, host=tuple(hosts)), profile)


def slowest_stage(topology, order, parts, batch=4, in_flight=3, copies=2):
    """From the definitions in docs/design/planner.md."""
    sizes, weights, worst = topology.profile.sizes, topology.profile.weights, 0
    for stage, (first, stop) in parts:
        kind, held = topology.kinds[order[stage].kind], in_flight if stop < len(sizes) else 1
        entering = sizes[first - 1].leaving if first else 10
        memory = (copies + held) * sum(weights[first:stop])
        memory += held * batch * (entering + sum(size.kept for size in sizes[first:stop]))
        operations = sum((3 if n else 2) * sizes[n].operations for n in range(first, stop))
        seconds = batch * operations / kind.flops
        for other, nbytes in ((stage - 1, entering), (stage + 1, sizes[stop - 1].leaving)):
            if 0 <= other < len(order):
                cards = (topology.hosts[order[n].host].network.bandwidth for n in (stage, other))
                seconds += batch * nbytes / min(cards)
        worst = max(worst, seconds if memory <= kind.memory else math.inf)
    return worst


@settings(max_examples=150)
@given(SEEDS)
def test_order_and_cuts_on_unequal_devices_links_and_memories_equal_brute_force(seed):
    topology = random_topology(np.random.default_rng(seed))
    team, workload = (
        tuple(topology.devices),
        StageWorkload(Pipeline(SCHEDULES["hetpipe"], 3, 1), False, 0, 2),
    )
    ways = dict(every_way(len(topology.profile), len(team)))
    best = min(
        slowest_stage(topology, order, parts)
        for order in itertools.permutations(team)
        for parts in ways.values()
    )
    fit = Fitter(topology).fit(team, 4, workload, thorough=True)
    assert (fit.short > 0) == math.isinf(best)
    assert math.isclose(slowest_stage(topology, fit.placements, ways[fit.cuts]), best)
    assert math.isclose(PipelineCostModel(topology, fit.placements, workload, 4).slowest(), best)


def test_a_job_without_cuts_gives_a_slower_stage_fewer_layers(tmp_path):
    def wide_layers_before_the_cut(*slowdown):
        model = {"sizes": [5, *[512] * 9, 3], "init": None}
        job = write_job(tmp_path, [worker(2, slowdown=[*slowdown], batch_size=256)], model=model)
        return (prepare(job_file.load(job))[0].job.worker[0].cuts[0] - 1) // 2

    assert [wide_layers_before_the_cut(*each) for each in ((1, 1), (3, 1), (1, 3))] == [4, 2, 6]


def deep_pipeline(layers, seed, memory=None):
    random = np.random.default_rng(seed)
    operations, kept, leaving, weights, scratch = random.integers(1, 1000, (5, layers))
    leaving = np.where(random.random(layers) < 0.2, np.inf, leaving)
    sizes = [
        *map(LayerCost, 1e5 * operations, *np.zeros((2, layers)), kept, scratch, [*leaving[1:], 1])
    ]
    kinds = tuple(DeviceKind(f"k{n}", "cpu", Flops(n * 1e9), memory=memory) for n in (1, 3, 2, 5))
    host = Host("a", devices=tuple(k.name for k in kinds), inside=LinkSpeed(Rate(1e3), Seconds(0)))
    profile = ModelProfile([""] * layers, sizes, weights, [0] * layers, 10)
    topology = Topology(Cluster(kind=kinds, host=(host,)), profile)
    return PipelineCostModel(
        topology,
        topology.devices,
        StageWorkload(Pipeline(SCHEDULES["hetpipe"], 3, 1), False, 0, 2),
        4,
    )


@pytest.mark.parametrize("seed", range(2))
def test_a_deep_model_is_cut_as_well_as_by_trying_every_place(seed, monkeypatch):
    def slowest():
        leanest = max((free := deep_pipeline(900, seed)).needs(free.leanest_cuts()))
        return leanest, free.slowest(), deep_pipeline(900, seed, Bytes(leanest + 1)).slowest()

    found = slowest()
    monkeypatch.setattr("hetps._costmodel.partitioner.MOST_PLACES", 900)
    assert found == slowest()
    assert found[1] < found[2] < math.inf


def test_a_stage_has_room_for_the_largest_scratch_space_of_its_layers():
    pipeline = deep_pipeline(37, 0)
    profile, copies = pipeline.topology.profile, 2 + pipeline.held(0)[0]
    for first, stop in itertools.combinations(range(38), 2):
        scratch = 4 * max(size.scratch for size in profile.sizes[first:stop])
        weights = copies * sum(profile.weights[first:stop])
        assert pipeline.besides_activations(0, first, stop) == weights + scratch


def test_ten_times_the_layers_do_not_mean_ten_times_the_stages_to_weigh(monkeypatch):
    weighed, computing = [], PipelineCostModel.computing

    def counting(pipeline, part, first, stop):
        weighed[-1] += np.broadcast(first, stop).size
        return computing(pipeline, part, first, stop)

    monkeypatch.setattr(PipelineCostModel, "computing", counting)
    for layers in (320, 3200):
        weighed.append(0)
        assert len(deep_pipeline(layers, 0).cuts()) == 3
    assert weighed[1] < 10 * weighed[0]
