"""The agent's own writes on the gallery's machines, whose libibverbs takes as long as each adapter would."""

import pytest
from msgspec.structs import replace

from tests.gallery.machine import load
from tests.gallery.stage import NODES, Stage

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def stage():
    with Stage() as stage:
        yield stage


def dgx(**really):
    """With two of its GPUs, and adapters that carry so many Gb/s in truth."""
    machine = load("dgx-h100")
    folder = "/sys/class/infiniband/{}/ports/1/really"
    files = {folder.format(name): str(really.get(name, 40)) for name in machine.adapters}
    return replace(machine, files=machine.files | files)


def timed(stage, machines, **options):
    report = stage.check(machines, only="rdma.bandwidth", skip=(), nproc_per_node=2, **options)
    return report, [finding for finding in report.findings if finding.check == "rdma.bandwidth"]


def test_a_slow_rail_is_named_with_its_node_and_port(stage):
    report, findings = timed(stage, dict.fromkeys(NODES, dgx()) | {"n2": dgx(mlx5_3=1)})
    (slow,) = (finding for finding in findings if finding.blame == "node")
    assert (slow.status, slow.hosts, slow.device) == ("warn", ["n2"], "mlx5_3:1"), findings
    assert "on mlx5_3:1 (rail 1)" in slow.summary
    exact = [flow for flow in report.measurements.rdma_flows if not flow.lower_bound]
    for flow in exact:
        truth = 1 if (flow.source, flow.rail) == ("n2", 1) else 40
        assert 0.9 < flow.bytes_per_second * 8 / 1e9 / truth <= 1.001, flow
    assert exact


@pytest.mark.parametrize(
    ("options", "gpu_ends", "why"),
    [
        ({"smoke": "auto"}, 2, None),
        ({"smoke": "auto", "setup": "export STANDIN_GPU_FULL=1"}, 0, "cuMemAlloc_v2 gave CUDA error 2"),
        ({"smoke": "off"}, 0, "the GPUs are to be left alone"),
    ],
)
def test_the_gpus_memory_is_used_or_the_report_says_why_not(stage, options, gpu_ends, why):
    report, _ = timed(stage, {"n1": load("dgx-h100")}, **options)
    flows = report.measurements.rdma_flows
    assert {(flow.source_port, flow.gpu_ends, flow.error) for flow in flows} == {
        (port, gpu_ends, None) for port in ("mlx5_0:1", "mlx5_3:1")
    }
    assert report.nodes["n1"].facts.why_host_memory == why


def test_beside_amd_gpus_the_hosts_memory_is_used_and_no_library_of_nvidias_is_missed(stage):
    report, _ = timed(stage, {"n1": load("mi300x")}, smoke="auto")
    assert {flow.gpu_ends for flow in report.measurements.rdma_flows} == {0}
    assert report.nodes["n1"].facts.why_host_memory == "preflight can't write from the memory of AMD's GPUs"
