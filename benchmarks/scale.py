"""Large clusters: 200 lab nodes over real SSH, and up to 16,384 from generated facts."""

import json
import resource
import subprocess
import sys
import time
from datetime import datetime, timezone

from preflight.analysis.attribution import first_pairs, pair
from preflight.analysis.pairing import rounds_for
from preflight.facts import Connection, Facts, RdmaFlow, RdmaTrial, Transfer
from preflight.job.topology.model import Plug, Topology
from preflight.render import formats, text
from preflight.report.build import build_report
from tests import facts
from tests.lab.cluster import PREFLIGHT, Lab, missing

# The peak memory of one command, which getrusage gives only to its parent.
PEAK = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"


def over_ssh(nodes, *flags):
    with Lab(nodes) as lab:
        lab.close_ephemeral_ports("n7")
        check = ["prlimit", "--nofile=1024", PREFLIGHT, "check", f"n[1-{nodes}]", "--smoke", "off", "-o", "r.json"]
        lab.run(*check, "--only", "node", timeout=900)  # fills the nodes' caches
        for more in ([], *flags):
            started = time.perf_counter()
            peak = int(lab.run(sys.executable, "-c", PEAK, *check, *more, timeout=900).stdout.split()[-1])
            seconds = time.perf_counter() - started
            report = json.loads((lab.folder / "r.json").read_text())
            assert (report["bad_hosts"], len(report["good_hosts"])) == (["n7"], nodes - 1), report["bad_hosts"]
            yield seconds, peak / 1000


def real():
    ((small, memory),) = over_ssh(20)
    print(f"| 20 nodes over SSH | {small:.1f} s | 1 | {memory:.0f} MB |", flush=True)
    for how, (seconds, memory) in zip(("", " through one jump host"), over_ssh(200, ["--jump", "n1"]), strict=True):
        print(f"| 200 nodes{how} | {seconds:.1f} s | {seconds / small:.1f} | {memory:.0f} MB |", flush=True)


def generated(count):
    scene = facts.Scene(nproc_per_node=9)  # one rank too many: a fault that all share
    nodes = {f"n{number}": facts.node(number, gpus=8) for number in range(1, count + 1)}
    hosts = scene.job.hosts = list(nodes)
    for node in nodes.values():
        facts.with_adapters(node, *(facts.adapter(f"mlx5_{number}") for number in range(8)))
    ports = [f"mlx5_{number}:1" for number in range(8)]
    measured = scene.measurements
    measured.connections = [
        Connection(a, b, nodes[b].own_name.bindable_ip, "ok", 0.1, 8948, True)
        for ends in first_pairs(hosts)
        for a, b in (ends, ends[::-1])
    ]
    measured.rdma = [
        RdmaTrial(*pair(host, hosts[at - stride]), ports, ports, [[None] * 8] * 8)
        for stride in (1, 2)
        for at, host in enumerate(hosts)
    ]
    plugs = [Plug(f"leaf{at // 32}", host) for at, host in enumerate(hosts)]
    measured.topology = Topology(plugs, {plug.leaf: "spine" for plug in plugs})
    ways = [way for ways in rounds_for(hosts, {plug.host: (plug.leaf,) for plug in plugs}) for way in ways]
    measured.transfers = [Transfer(*way, 2e9) for way in ways]
    measured.rdma_flows = [
        RdmaFlow(*way, rail, port, port, 49e9)
        for way in (*zip(hosts, hosts, strict=True), *ways)
        for rail, port in enumerate(ports)
    ]
    measured.rendezvous[0].outcomes = dict.fromkeys(hosts, "ok")
    started = time.perf_counter()
    report = build_report(scene.job, Facts(nodes, measured), datetime.now(timezone.utc), 0)
    assert text.render(report).plain.count("✗") == 1
    for name in formats.EXTENSIONS.values():
        formats.render(report, name)
    print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)


def simulated():
    first = None
    for count in (1024, 4096, 16384):
        command = [sys.executable, "-c", f"from benchmarks.scale import generated; generated({count})"]
        seconds, memory = map(float, subprocess.check_output(command).split())
        first = first or seconds
        print(f"| {count:,} nodes, simulated | {seconds:.1f} s | {seconds / first:.1f} | {memory:.0f} MB |", flush=True)


if __name__ == "__main__":
    if reason := missing():
        sys.exit(reason)
    print("| Work | Time | Against the smaller | The coordinator's peak memory |\n|---|---|---|---|")
    for name in sys.argv[1:] or ("real", "simulated"):
        {"real": real, "simulated": simulated}[name]()
