"""Which rank takes which role."""

import pytest

from hetps._core.errors import InputError
from hetps._launch.assignment import RankInfo, assign_roles
from hetps._train import job_file

from support import write_job


@pytest.fixture
def mixed(tmp_path):
    """Two workers that each cross from an A100 to an A10, and a server beside the A10s."""
    table = {"devices": ["cuda"] * 2, "hosts": ["a", "b"], "kinds": ["big", "small"], "count": 2}
    hardware = {"big": "A100", "small": "a10"}
    return job_file.load(
        write_job(tmp_path, [table], sync={"hosts": ["b"]}, plan={"hardware": hardware})
    )


def on(host, *gpus):
    return RankInfo(host, "Xeon", [(f"{host}{n}", f"NVIDIA {name}") for n, name in enumerate(gpus)])


def test_ranks_take_the_roles_of_the_hosts_and_gpus_that_they_land_on(mixed):
    first, second = on("n7", "A100", "A100"), on("n3", "A100", "A10", "A10")
    roles, note = assign_roles(mixed, [first, first, second, second, second])
    assert [(role.number, role.device) for role in roles] == [
        *((0, "cuda:0"), (2, "cuda:1")),
        *((1, "cuda:1"), (3, "cuda:2"), (4, "cpu")),
    ]
    assert note is None
    roles, note = assign_roles(mixed, [on("box", "A10", "A100", "A10", "A100")] * 5)
    assert [role.device for role in roles] == ["cuda:1", "cuda:0", "cuda:3", "cuda:2", "cpu"]
    assert "all its ranks are on this one" in note


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        (
            [on("x", "A100", "A100")] * 2 + [on("y", "A100", "A100")] * 3,
            "b .* needs 3 ranks, with 2 x a10",
        ),
        ([on("x", "A100")] * 2 + [on("y", "A10", "A10")] * 3, "x has 2 ranks .* 1 x NVIDIA A100"),
        ([on("x", "A100", "A100")] * 3 + [on("y", "A10", "A10")] * 2, "a .* needs 2 ranks"),
        ([on("y", "A10", "A10")] * 3 + [on("x", "A100", "A100")] * 2, "rank 0 among them"),
    ],
)
def test_ranks_that_land_elsewhere_are_refused(mixed, ranks, message):
    with pytest.raises(InputError, match=message):
        assign_roles(mixed, ranks)


def test_a_host_that_would_suit_anything_is_kept_for_the_stage_that_needs_it(tmp_path):
    tables = [{"devices": ["cpu", "cpu", "cuda"], "hosts": [*"abc"], "kinds": ["k", "k", "big"]}]
    job = write_job(tmp_path, tables, sync={"mode": "bsp"}, plan={"hardware": {"big": "A100"}})
    roles, _ = assign_roles(job_file.load(job), [on("x"), on("y", "A100"), on("z")])
    assert [role.number for role in roles] == [0, 2, 1]
