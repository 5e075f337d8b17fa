"""What keeps a check of thousands of nodes linear, and its memory small. Work is counted, never timed."""

import gc
import weakref
from collections import Counter

import pytest

from preflight.coordinator import ranks, rdma
from preflight.facts import Clock, Facts, Round
from tests.coordinator.large_cluster import PLANTED, LargeCluster, problems
from tests.coordinator.simulation import FOR_EVER, Outcome, Simulation
from tests.fabric.simulation import SimulatedFabric
from tests.facts import Scene, adapter, with_adapters
from tests.simulation import fleet_of


def test_a_whole_check_finds_exactly_what_was_planted():
    assert problems(LargeCluster(72).check()) == PLANTED


@pytest.mark.parametrize(
    "hangs",
    [
        lambda attempt: "n3" in attempt.gpus and len(attempt.gpus) > 1,
        lambda attempt: not attempt.switch,
        lambda attempt: any(int(host[1:]) % 2 for host in attempt.gpus),
    ],
    ids=["one node in company", "all without a switch", "half even alone"],
)
def test_reading_the_rounds_grows_with_the_nodes_and_not_with_their_square(hangs, monkeypatch):
    reads = Counter()

    class Counted(Round):
        def __getattribute__(self, name):
            reads[nodes] += name == "ranks"
            return super().__getattribute__(name)

        @property
        def all_ranks(self):
            reads[nodes] += len(self.ranks)
            return super().all_ranks

    monkeypatch.setattr(ranks, "Round", Counted)
    for nodes in (8, 32):
        Simulation(nodes, 2, lambda attempt: hangs(attempt) and Outcome({"first result": FOR_EVER})).run()
    assert reads[8] < reads[32] < 4.5 * reads[8]


def _fleet():
    scene = Scene(3)
    return scene, fleet_of(scene.job, None, Facts(scene.nodes, scene.measurements))


def test_views_keep_what_follows_from_the_surveys_until_one_changes():
    scene, fleet = _fleet()
    ports = fleet.view().all_nodes["n3"].open_rdma_ports
    scene.last.clock = Clock(5, 0)
    node = fleet.view().all_nodes["n3"]
    assert node.open_rdma_ports is ports
    assert node.facts.clock == Clock(5, 0)
    with_adapters(scene.last, adapter("mlx5_7"))
    assert [nic.name for nic in fleet.view().all_nodes["n3"].open_rdma_ports] == ["mlx5_7:1"]


def test_a_view_that_is_replaced_is_freed_without_the_collector():
    _, fleet = _fleet()
    gc.disable()
    try:
        earlier = weakref.ref(fleet.nodes_for("rdma")[0].cluster)
        fleet.view()
        assert earlier() is None
    finally:
        gc.enable()


def test_rdma_pairs_in_several_batches_give_the_same_trials(monkeypatch):
    def trials():
        fabric = SimulatedFabric(12, 4, rails=2, only=["rdma.link"])
        fabric.limits["out", "n7", 1] = 0
        assert [hosts for *_, hosts in fabric.run()] == [["n7"]]
        return fabric.report.measurements.rdma

    at_once = trials()
    monkeypatch.setattr(rdma, "_PAIRS_AT_ONCE", 5)
    assert trials() == at_once
