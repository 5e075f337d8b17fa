import pytest

from preflight.agent.records.node import Limit
from preflight.agent.records.rdma import CallError, Verbs
from tests.facts import Scene, adapter, with_adapters


def test_adapters_that_verbs_cannot_see():
    scene = Scene()
    scene.last.verbs = Verbs(library_error="not found")
    assert scene.problems() == ["rdma.devices warn job n1"]
    assert scene.env(NCCL_NET="IB").problems() == ["rdma.devices fail job n1"]


@pytest.mark.parametrize(
    ("nodes", "named", "problems"),
    [
        (1, "", []),
        (1, "mlx5", []),
        (1, "=mlx5_0,mlx5_1", ["rdma.ports fail node n1"]),
        (1, "mlx5_1:1", ["rdma.ports fail node n1"]),
        (2, "", []),
        (3, "", ["rdma.ports warn node n3"]),
        (3, "^mlx5_1", []),
    ],
)
def test_which_down_ports_count(nodes, named, problems):
    scene = Scene(nodes).env(NCCL_IB_HCA=named)
    with_adapters(scene.last, adapter("mlx5_0"), adapter("mlx5_1", "DOWN"))
    assert scene.problems() == problems


def test_a_port_slower_than_on_its_peers():
    scene = Scene(3)
    scene.last.adapters[1].ports[0].gigabits = 100
    assert scene.problems() == ["rdma.ports warn node n3"]


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"NCCL_IB_HCA": "ib0"}, "silently fall back to TCP"),
        ({"NCCL_IB_HCA": "mlx5_0,mlx5_1"}, "also matches mlx5_10"),
        ({"NCCL_IB_HCA": "=mlx5_0, mlx5_1"}, "there is no ' mlx5_1'"),
        ({"NCCL_IB_DISABLE": "1"}, "use TCP"),
    ],
)
def test_what_nccl_ib_hca_selects(env, said):
    scene = Scene().env(**env)
    with_adapters(scene.last, adapter("mlx5_0"), adapter("mlx5_1"), adapter("mlx5_10"))
    assert scene.problems() == ["rdma.hca warn job n1"]
    assert said in scene.said("rdma.hca").summary


def test_ethernet_beside_infiniband_matters_only_if_it_is_as_fast():
    for gigabits, problems in ((100, []), (400, ["rdma.hca warn job n1"])):
        scene = Scene()
        with_adapters(scene.last, adapter("mlx5_0"), adapter("mlx5_1", gigabits=gigabits, layer="Ethernet"))
        assert scene.problems() == problems


def test_a_low_limit_is_one_failure_whichever_check_runs():
    scene = Scene()
    scene.last.host.memlock = Limit(65536, None)
    scene.last.registrations[0].error = CallError("ibv_reg_mr", 12, "ENOMEM", "Cannot allocate memory")
    assert scene.problems() == ["rdma.register fail job n1"]
    assert "ulimit -l unlimited" in scene.said("rdma.register").fix
    scene.job.skip = ["rdma.register"]
    assert scene.problems() == ["rdma.memlock fail job n1"]
    scene.job.backend = "gloo"
    assert scene.problems() == []
