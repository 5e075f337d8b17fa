"""What every gate shares, seen through the two that need no scheduler."""

import fcntl
import json
import subprocess
import time

import pytest

from tests.gate.nodes import (
    HEALTHY,
    INSTALLED,
    LAUNCHER,
    REMAP_PENDING,
    REMAP_REASON,
    configure,
    gate,
    gpu_node,
    install,
    sh,
)
from tests.lab import hardware
from tests.lab.cluster import PREFLIGHT


@pytest.fixture
def node(lab):
    return lambda *nvml, **more: install(lab(1, gpu_node(*nvml, **more), sshd=False))


def test_the_shipped_detector_configuration_sees_a_fault_and_the_recovery(node):
    nodes = node(HEALTHY | {"1.TotalEccErrors": "0 123456789 0 0"})
    (rule,) = json.loads((LAUNCHER / "kubernetes/node-problem-detector.json").read_text())["rules"]
    assert f"--timeout {rule['timeout'].removesuffix('s')})" in sh(nodes, "n1", f"cat {rule['path']}")
    broken = nodes.run_on("n1", rule["path"])
    assert broken.returncode == 1 and broken.stdout.startswith("gpu.ecc GPU 1") and len(broken.stdout.strip()) == 80
    assert gate(nodes, "npd", "--dry-run", "--timeout", 60)[0] == 2
    nodes.set_nvml("n1", HEALTHY)
    assert [nodes.run_on("n1", rule["path"]).returncode for _ in range(3)] == [1, 1, 0]
    sh(nodes, "n1", f"printf '#!/bin/sh\\nexit 1\\n' >{INSTALLED}")
    assert nodes.run_on("n1", rule["path"]).returncode == 2


def test_a_gpu_that_nvml_has_dropped_is_the_nodes_fault_only_where_none_can_be_hidden(node):
    nodes = node(sys=hardware.pci_gpus(3))
    sh(nodes, "n1", "for gpu in /sys/bus/pci/devices/*; do ln -s ../../drivers/nvidia $gpu/driver; done")
    (nodes.folder / "etc-preflight/three.toml").write_text("[expect]\ngpus = 3\n")
    settings, in_a_container = 'profile = "three.toml"\ntimeout = 60\n', {"container": "docker"}
    configure(nodes, settings)
    assert gate(nodes, "npd", env=in_a_container)[0] == 2
    configure(nodes, settings + "all_gpus_given = true")
    assert gate(nodes, "npd", env=in_a_container)[0] == 1


def test_a_busy_node_passes_with_no_packet_sent_and_no_torch(node, tmp_path):
    busy = HEALTHY | {"0.Process": f"4242 {79 << 30}", "0.MemoryInfo": f"{80 << 30} 0 {80 << 30}", "0.ComputeMode": "3"}
    nodes = node(busy, torch={"cuda": "IB", "watch": str(tmp_path / "torch")})
    # Any look-up would now go to a name server, in the head namespace.
    sh(nodes, "n1", ": >/etc/hosts; echo nameserver 10.100.0.254 >/etc/resolv.conf")
    sent = "cat /sys/class/net/eth0/statistics/tx_bytes"
    sh(nodes, "n1", "sysctl -q net.ipv6.conf.eth0.disable_ipv6=1")
    before = sh(nodes, "n1", sent)
    code, said = gate(nodes, "nagios", "--timeout", 60, "--smoke", "nccl")
    assert code == 0 and said.startswith("PREFLIGHT OK") and "no all-reduce: GPU 0 is in use" in said, said
    assert sh(nodes, "n1", sent) == before
    assert not (tmp_path / "torch").exists()


def test_a_site_checks_words_stay_one_harmless_line(node):
    nodes = node()
    site = nodes.folder / "etc-preflight"
    (site / "fans").write_text("#!/bin/sh\nprintf 'fan \\033[2Jstopped\\nfix: a | b\\n'; exit 2\n")
    (site / "site.toml").write_text('[site.fans]\nrun = "fans"\npassive = true\n')
    configure(nodes, 'profile = "site.toml"\ntimeout = 60')
    assert gate(nodes, "nagios") == (2, r"PREFLIGHT CRITICAL - site.fans fan \x1b[2Jstopped; fix: a / b")


def test_an_xid_outlives_the_kernel_log_until_the_reset_is_declared(node):
    logged = f"4,1,{int((time.monotonic() - 5) * 1e6)},-;NVRM: Xid (PCI:0000:2b:00): 119, GSP timeout\n"
    nodes = node(kmsg=logged)
    configure(nodes, "passes_to_recover = 1\ntimeout = 60")
    assert gate(nodes, "nagios")[0] == 2
    (nodes.folder / "n1/kmsg").write_text("")
    code, said = gate(nodes, "nagios")
    assert code == 2 and "logged Xid 119" in said and "--after-reset" in said
    (nodes.folder / "n1/kmsg").write_text(logged)
    assert [gate(nodes, "nagios", *flags)[0] for flags in (["--after-reset"], [])] == [0, 0]


def test_an_agent_that_dies_a_damaged_ledger_and_a_second_run_accuse_no_node(node):
    nodes = node()
    site = nodes.folder / "etc-preflight"
    (site / "crash").write_text("#!/bin/sh\nkill -KILL $(ps -o ppid= -p $PPID)\n")
    (site / "site.toml").write_text('[site.crash]\nrun = "crash"\npassive = true\n')
    configure(nodes, f'state = "{nodes.folder}/state"\ntimeout = 20')
    code, said = gate(nodes, "npd", "--profile", site / "site.toml")
    assert code == 2 and "the agent died" in said, said

    (nodes.folder / "state/npd.json").write_text("{")
    assert [gate(nodes, "npd")[0] for _ in range(2)] == [2, 0]

    nodes.set_nvml("n1", REMAP_PENDING)
    with (nodes.folder / "state/npd.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert gate(nodes, "npd") == (2, "another run of this gate is under way")
    assert gate(nodes, "npd") == (1, REMAP_REASON)


def test_the_deadline_holds_where_nothing_else_has_one(node):
    nodes = node()
    sh(nodes, "n1", "mkfifo never.toml")
    assert gate(nodes, "npd", "--profile", "never.toml") == (2, "the gate ran out of time")


# A traced process stops on its way out, even after SIGKILL, as one does that a driver holds.
HOLDING = """
import ctypes, subprocess, sys, time
for _ in range(300):
    if pid := subprocess.run(["pgrep", "-x", "probe:nvml"], capture_output=True).stdout:
        break
    time.sleep(0.1)
SEIZE, TRACE_EXIT = 0x4206, 0x40
assert ctypes.CDLL(None).ptrace(SEIZE, int(pid), 0, TRACE_EXIT) == 0
sys.stdin.read()
"""


def test_a_probe_that_cannot_be_killed_is_a_hung_driver_and_gets_no_second(node):
    nodes = node(HEALTHY | {"-.Init": "!hang"})

    def is_hung():
        time.sleep(4)
        code, said = gate(nodes, "nagios")
        assert "the nvml probe of an earlier run" in said
        return code == 2 and "gpu.driver hung" in said

    with subprocess.Popen(nodes.command("python", "-c", HOLDING), stdin=subprocess.PIPE):
        assert gate(nodes, "nagios", "--timeout", 15)[0] == 3  # slow is not yet hung
        nodes.wait_until(is_hung, seconds=60)
        assert nodes.run("pgrep", "-c", "-x", "probe:nvml").stdout == "1\n"


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("slurm-prolog --no-such-flag", 0, "--no-such-flag"),
        ("slurm-prolog --config missing.toml", 0, "cannot read missing.toml"),
        ("nagios --no-such-flag", 3, "PREFLIGHT UNKNOWN - "),
        ("nagios --only gpu.rank", 3, "did you mean gpu.ranks?"),
        ("npd --timeout nan", 2, "--timeout takes"),
        ("slurm-health --every 5", 2, "--every is for kubernetes"),
        ("slurm-health --node n[1-4]", 2, "not the name of one node"),
        ("", 2, "slurm-health"),
    ],
)
def test_wrong_usage_is_one_line_and_what_the_consumer_takes_for_no_verdict(lab, arguments, code, said):
    done = lab(1, sshd=False).run_on("n1", PREFLIGHT, "gate", *arguments.split())
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode == code and said in line
