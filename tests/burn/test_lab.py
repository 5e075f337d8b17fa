"""Burn-ins of lab nodes. Speeds are scored by `python -m tests.burn`, since they need a steady machine."""

import json
import signal
import subprocess

from tests.facts import hold_to_declarations
from tests.lab import hardware
from tests.lab.cluster import PREFLIGHT, NodeSpec, Result

UNTIMED = ("--nproc-per-node", "1", "--skip", "burn.speed,burn.copy,burn.throttle")


def start(cluster, *arguments):
    """Returns once the load has told its progress."""
    words = cluster.command(  # a suite that was started with & ignores SIGINT
        "sh",
        "-c",
        'echo $$ >pid; exec env --default-signal "$@"',
        "-",
        PREFLIGHT,
        "burn-in",
        "-o",
        "r.json",
        *arguments,
    )
    run = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert any(" left" in line for line in run.stderr)
    return run


def finish(cluster, run):
    out, err = run.communicate(timeout=240)
    report = json.loads((cluster.folder / "r.json").read_text())
    hold_to_declarations(report["findings"])
    cluster.wait_until(lambda: not cluster.processes(), seconds=10)
    return Result(subprocess.CompletedProcess([], run.returncode, out, err), report)


def burners(cluster, node):
    """As the head sees them. They are the children of the fork server, as is the first node's store."""
    listed = cluster.sh(f"ip netns pids {node} | xargs ps -o pid=,ppid=,args= -p").splitlines()
    forks = dict(line.split()[:2] for line in listed if "fork_server" in line)
    return [pid for pid, parent in forks.items() if parent in forks]


def test_each_defect_names_its_node_and_the_others_burn_on(lab):
    defects = {"n2": "stuck-bit", "n3": "swap", "n4": "bad-word", "n5": "crash"}
    cluster = lab(5, **{node: NodeSpec(torch={"defect": name}) for node, name in defects.items()})
    result = cluster.check("n[1-5]", "--duration", "12s", *UNTIMED, "--history", "h.db", command="burn-in")
    named = sorted((host, check, blame) for check, blame, hosts in result.failures for host in hosts)
    assert named == [(node, "burn.memory" if node == "n4" else "burn.correct", "node") for node in defects], result
    assert (result.code, result["good_hosts"]) == (1, ["n1"]), result
    assert "element 1234 is 0x" in result.one("burn.memory", "fail")["evidence"]["first"]
    assert cluster.processes() == []
    assert cluster.run(PREFLIGHT, "show", "report-1.json").stdout == result.out
    assert "burn.memory" in cluster.run(PREFLIGHT, "history", "n4", "--history", "h.db").stdout


def test_gpus_are_loaded_and_watched_and_a_busy_node_is_left_alone(lab):
    sensors = {
        "Temperature": 61,
        "PowerUsage": 650_000,
        "ClockInfo": "1 1755 2",
        "Serial": "165",
        "PcieReplayCounter": 9,
    }
    idle = hardware.gpus(
        1, **{f"0.{call}": answer for call, answer in sensors.items()}, **{"0.NvLinkErrorCounter": "5 1"}
    )
    node, busy = (
        NodeSpec(nvml=answers, torch={"cuda": "Socket", "memory": 12 << 20})
        for answers in (idle, idle | {"0.Process": f"4242 {9 << 30}"})
    )
    cluster = lab(3, node, n3=busy)
    run = start(cluster, "n[1-3]", "--duration", "20s", "--skip", "burn.speed", "-o", "r.html")
    cluster.wait_until(lambda: burners(cluster, "n2"), seconds=60)
    assert burners(cluster, "n3") == []
    cluster.set_nvml("n2", idle | {"0.TotalEccErrors": "12 1 9000 4", "0.CurrentClocksThrottleReasons": "0x4c"})
    result = finish(cluster, run)
    assert ("burn.errors", "node", ["n2"]) in result.failures, result
    assert result.one("burn.correct", "unknown")["hosts"] == ["n3"]
    assert "bf16, fp16, fp32, fp64, tf32" in result.one("burn.correct", "pass")["summary"]
    healthy, hot = (result["nodes"][name]["facts"]["burn"] for name in ("n1", "n2"))
    (gauges,), (device,) = healthy["gauges"], healthy["devices"]
    read = {name: set(series["values"]) for name, series in gauges["series"].items()}
    assert read == {"celsius": {61}, "watts": {650}, "megahertz": {1755}}
    assert (gauges["slowdowns"], list(gauges["rises"].values()), list(hot["gauges"][0]["slowdowns"])) == (
        {},
        [0] * 5,
        ["heat"],
    )
    assert set(device["series"]) == {"arithmetic", "memory", "to device", "to host", "all-reduce"}
    assert 0 < device["patterned_bytes"] < device["memory_bytes"]
    assert "Temperature on n2" in (cluster.folder / "r.html").read_text()


def test_a_node_that_dies_is_named_and_ctrl_c_still_gives_a_report(lab):
    cluster = lab(3)
    run = start(cluster, "n[1-3]", "--duration", "60s", *UNTIMED)
    cluster.wait_until(lambda: burners(cluster, "n2"), seconds=60)
    before = burners(cluster, "n2")
    cluster.sh("ip netns pids n3 | xargs kill -KILL || true")
    assert any("trouble on n3" in line for line in run.stderr)
    cluster.wait_until(lambda: burners(cluster, "n2") not in ([], before), seconds=60)
    cluster.sh(f"kill -{signal.SIGINT.value} $(cat pid)")
    result = finish(cluster, run)
    assert (result.code, result.failures) == (130, [("node.agent", "node", ["n3"])]), result
    finding = result.one("burn.correct", "unknown")
    assert (finding["hosts"], finding["summary"].split()[0]) == (["n1", "n2"], "interrupted")
    assert "interrupted after" in result.out
    assert result["measurements"]["burn"]["breakdowns"] == []


def test_collectives_that_fail_under_load_end_no_nodes_burn_in(lab):
    cluster = lab(2, n2=NodeSpec(torch={"defect": "lost-collective"}))
    result = cluster.check("n[1-2]", "--duration", "10s", *UNTIMED, command="burn-in")
    assert (result.failures, result["bad_hosts"]) == ([("burn.collectives", "link", ["n1", "n2"])], []), result
    assert result.one("burn.correct", "pass")["hosts"] == ["n1", "n2"]


def test_an_ordinary_check_sees_a_stuck_low_bit(lab):
    node = NodeSpec(nvml=hardware.gpus(2), torch={"cuda": "Socket", "defect": "stuck-bit", "local_rank": 1})
    result = lab(1, node).check("n1", "--only", "gpu.compute")
    assert result.one("gpu.compute", "fail")["device"] == hardware.bus_id(1)
