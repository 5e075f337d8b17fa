import contextlib
import random
import subprocess
from pathlib import Path

import pytest

from preflight.coordinator.entry import vetted
from preflight.job.describe import describe
from preflight.job.inputs import UsageError
from preflight.job.options import Options
from preflight.job.profile_files import shipped_profiles
from tests.facts import Scene
from tests.lab import hardware
from tests.lab.cluster import PREFLIGHT, NodeSpec

SITE = Path(__file__).parents[2] / "checks/site"


def checked_profile(name):
    return vetted(describe(Options(profile=name), [], {}).job).profile


@pytest.fixture
def profile(tmp_path):
    def load(text):
        (tmp_path / "site.toml").write_bytes(text.encode())
        return checked_profile(str(tmp_path / "site.toml"))

    return load


def test_shipped_profiles_load_and_their_floors_have_sources():
    floors = {name: checked_profile(name).rules.floors.one_node for name in shipped_profiles()}
    assert [name for name, floor in floors.items() if floor and floor.source] == [
        f"{model}-8x-ib" for model in ("a100", "b200", "h100", "h200")
    ]
    assert [name for name in floors if not floors[name]] == [
        "gb200-4x-ib",
        "h100-8x",
        "h100-8x-efa",
        "mi250-4x",
        "mi300x-8x",
        "mi300x-8x-ib",
        "pcie-ethernet",
    ]


def test_ranges_and_extending(profile):
    loaded = profile(
        '\ufeffextends = "h100-8x-ib"\r\n[expect]\r\nrdma_ports = 4\r\n[hosts."n[2-3]".expect]\r\ngpus = 4\r\n'
    )
    seen = [loaded.rules_for(host).expect for host in ("n1", "me@n2:22", "n3.example.org")]
    assert [(each.gpus, each.rdma_ports, each.nvlinks) for each in seen] == [(8, 4, 18), (4, 4, 18), (4, 4, 18)]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[expect]\ngpu = 8", "did you mean expect.gpus"),
        ("[expcet]\ngpus = 8", "did you mean expect"),
        ("gpus = 8", r"gpus under \[expect\]"),
        ('[hosts."n1".thresholds]\nxid_hour = 1', "thresholds.xid_hours"),
        ('[expect]\ngpus = "8"', "expect.gpus"),
        ('[severity]\n"gpu.pci" = "fail"', "did you mean gpu.pcie"),
        ('[severity]\ngpu.pcie = "fail"', "in quotes"),
        ('[severity]\n"gpu.pcie" = "error"', "takes fail, off, warn"),
        ("[hosts.n1]\n[hosts.'n[1-2]']", "n1 is in both"),
        ("", "it is empty"),
        ("[expect", "line 1|end of document"),
    ],
)
def test_mistakes_are_named(profile, text, said):
    with pytest.raises(UsageError, match=said):
        profile(text)


def test_any_text_gives_a_profile_or_a_usage_error(profile):
    chance = random.Random(3)
    keys = ["expect", "gpus", "hosts", "n1", "site", "run", "extends", "severity", "xid", "floors", "one_node", "'a b'"]
    loaded = 0
    for _ in range(600):
        path = ".".join(chance.choices(keys, k=chance.randint(1, 3)))
        with contextlib.suppress(UsageError):
            loaded += bool(
                profile(f"{path} = {chance.choice(['1', '[]', '{}', 'true', repr('x'), '-1'])}").rules_for("n1")
            )
    assert loaded


def test_expectations_and_severities_per_range(profile):
    scene = Scene(3)
    scene.job.profile = profile("""
        expect = {pcie_width = 32, rdma_ports = 2, rdma_gigabits = 400}
        hosts.n2.severity."gpu.pcie" = "fail"
        hosts.n3.severity."gpu.pcie" = "off"
        hosts.n3.expect = {rdma_ports = 3, nvlinks = 18, memory_gib = 4000}
    """)
    expected = {"gpu.pcie warn node n1", "gpu.pcie fail node n2", "rdma.ports fail node n3", "host.memory fail node n3"}
    assert set(scene.problems()) == expected


def test_what_is_learnt_passes_and_catches_a_change_in_saved_facts(lab):
    def node(gpus):
        return NodeSpec(nvml=hardware.gpus(gpus), sys=hardware.adapter("mlx5_0"))

    cluster = lab(3, node(4), n3=node(2))
    only = ("--only", "gpu,rdma.ports,host", "--skip", "gpu.count")
    learnt = cluster.run(PREFLIGHT, "learn", "n[1-3]", *only)
    (cluster.folder / "site.toml").write_text(learnt.stdout)
    assert checked_profile(str(cluster.folder / "site.toml")).rules_for("n3").expect.gpus == 2, learnt
    assert cluster.check("n[1-3]", *only[:2], "--smoke", "off", "--profile", "site.toml")["verdict"] == "pass"
    cluster.set_nvml("n3", hardware.gpus(2, **{"1.NvLinkState": "1" * 17 + "0"}))
    assert cluster.check("n3", *only, "--smoke", "off").code == 0
    again = cluster.run(PREFLIGHT, "show", "report-2.json", "--profile", "site.toml")
    assert (again.returncode, "has 17 NVLinks up, and the profile expects 18" in again.stdout) == (1, True), again
    assert cluster.run(PREFLIGHT, "learn", "n3", "--gpus", 8).returncode == 1


def test_site_checks_are_shipped_and_run_under_a_deadline(lab):
    cluster = lab(2)
    (cluster.folder / "mine").write_text(
        '#!/bin/sh\n[ "$1" = hang ] && sleep 600\n[ $(hostname) = n1 ] && exit 0\n'
        'echo "scratch is $2 | free=0"; echo "fix: clear it"; exit $1\n'
    )
    (cluster.folder / "site.toml").write_text("""
        site.full = {run = "mine", arguments = ["2", "$(full)"]}
        site.tight = {run = "mine", arguments = ["1", "tight"], passive = true}
        site.stuck = {run = "mine", arguments = ["hang"], timeout = 1}
        site.dcgm.run = "dcgm-diag"
    """)
    result = cluster.check("n[1-2]", "--profile", "site.toml", "--only", "site")
    assert (result.failures, result["bad_hosts"]) == ([("site.full", "node", ["n2"])], ["n2"]), result
    assert [result.one("site.full", "fail")[key] for key in ("summary", "fix")] == ["scratch is $(full)", "clear it"]
    assert result.one("site.tight", "warn")["hosts"] == ["n2"]
    assert result.one("site.stuck", "unknown")["summary"] == "no answer in 1 s"
    assert result.one("site.dcgm", "unknown")["summary"] == "dcgmi is not installed"
    assert cluster.processes() == []
    assert cluster.check("n[1-2]", "--profile", "site.toml", "--only", "site", "--passive")["verdict"] == "warn"


@pytest.mark.parametrize(
    ("check", "tool", "prints", "exits", "status"),
    [
        ("dcgm-diag", "dcgmi", "| Persistence Mode | Pass |", 0, 0),
        ("dcgm-diag", "dcgmi", "| Page Retirement/Row Remap | Fail |", 226, 2),
        ("dcgm-diag", "dcgmi", "Error: unable to establish a connection to the specified host", 255, 3),
        ("services", "systemctl", "active", 0, 0),
        ("services", "systemctl", "failed", 3, 2),
        ("services", "systemctl", "", 1, 3),
    ],
)
def test_the_example_site_checks(tmp_path, check, tool, prints, exits, status):
    (tmp_path / tool).write_text(f"#!/bin/sh\necho '{prints}'; exit {exits}")
    (tmp_path / tool).chmod(0o755)
    assert subprocess.run([SITE / check, "1"], env={"PATH": f"{tmp_path}:/usr/bin:/bin"}).returncode == status


def test_readings_come_through_the_real_bindings(lab):
    faults = {
        "0.RemappedRows": "0 1 1 0",
        "1.Process": "1 4096",
        "2.CurrentClocksThrottleReasons": "0x48",
        "3.Field230": "2",
    }
    faults |= {"1.GpuFabricInfo": "2 0", "2.EccMode": None, "2.TotalEccErrors": None}
    kmsg = f"4,9,{10**15},-;NVRM: Xid (PCI:0000:3b:00): 119, pid=1, name=python, Timeout\n"
    cluster = lab(1, NodeSpec(nvml=hardware.gpus(4, **faults), kmsg=kmsg))
    cluster.sh("mkfifo stuck")
    result = cluster.check(
        "n1", "--smoke", "off", "--path", "/etc", "--path", "/absent", "--path", cluster.folder / "stuck"
    )
    said = {
        (each["check"], each["status"], each["device"] or each["blame"]) for each in result["findings"] if each["blame"]
    }
    assert said == {
        ("gpu.remap", "fail", hardware.bus_id(0)),
        ("gpu.busy", "warn", hardware.bus_id(1)),
        ("gpu.fabric", "fail", hardware.bus_id(1)),
        ("gpu.throttle", "warn", hardware.bus_id(2)),
        ("gpu.xid", "fail", hardware.bus_id(2)),
        ("gpu.recovery", "fail", hardware.bus_id(3)),
        ("host.paths", "fail", "job"),
        ("host.paths", "fail", "node"),
    }, result
    assert "root's bash (pid 1)" in result.one("gpu.busy", "warn")["summary"]
    assert cluster.processes() == []


def test_a_range_that_matches_no_host_is_mentioned_where_a_host_has_none(profile):
    loaded = profile('[hosts."gpu[1-8]".expect]\ngpus = 8\n[hosts."n[1-2]".expect]\ngpus = 4')
    assert "no checked host is in gpu[1-8]; gpu01 got" in loaded.unmatched_ranges(["gpu01", "n1"])
    assert [loaded.unmatched_ranges(hosts) for hosts in (["n1"], ["n1", "gpu1.example.org", "login"])] == [None, None]


def test_only_a_person_is_told_of_an_unmatched_range(lab):
    cluster = lab(0)
    (cluster.folder / "site.toml").write_text('[hosts."gpu[1-8]".expect]\ngpus = 8')
    commands = ("check --only node", "check --only node --quiet", "gate nagios --only host --dry-run")
    runs = [cluster.run(PREFLIGHT, *command.split(), "--profile", "site.toml") for command in commands]
    assert ["gpu[1-8]" in done.stdout + done.stderr for done in runs] == [True, False, False], runs
