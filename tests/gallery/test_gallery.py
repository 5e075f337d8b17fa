"""Every machine passes when it is healthy, and gives the right finding for each fault that it can have."""

import dataclasses
import functools
import re

import msgspec
import pytest
from msgspec.structs import replace

from preflight.analysis.findings import Status
from preflight.facts import Facts, Measurements
from preflight.gate.ledger import Ledger
from preflight.gate.verdict import Standing
from preflight.job.profile_files import load_profile
from preflight.render.learn import learnt_profile
from preflight.report.build import build_report
from tests.facts import hold_to_declarations
from tests.gallery.fault import FAULTS, traits
from tests.gallery.machine import NAMES, load
from tests.gallery.stage import NODES, Stage

pytestmark = pytest.mark.lab

SPOILT = NODES[-1]
CELLS = [(name, fault) for name in NAMES for fault in FAULTS if FAULTS[fault].applies_to(load(name))]


class Healthy:
    """What is found of healthy machines, which the faults start from."""

    def __init__(self, stage):
        self._folder = stage.folder
        self.alone = functools.cache(lambda name: stage.check({SPOILT: load(name)}))
        self.group = functools.cache(lambda name: stage.check(dict.fromkeys(NODES, load(name))))

    def profile(self, name):
        if load(name).profile:
            return load(name).profile
        (path := self._folder / f"{name}.toml").write_text(learnt_profile(self.group(name)))
        return str(path)


@pytest.fixture(scope="module")
def stage():
    with Stage() as stage:
        yield stage


@pytest.fixture(scope="module")
def healthy(stage):
    return Healthy(stage)


def judged(report, facts=None, **job):
    return build_report(replace(report.job, **job), facts or report.facts, report.started, report.seconds)


def problems(report):
    hold_to_declarations(msgspec.to_builtins(report.findings))
    return [finding for finding in report.findings if finding.is_problem]


def spelled(finding):
    return f"{finding.check} {finding.status.value} {finding.blame.value if finding.blame else ''}".strip()


def passed(report):
    return {each.check for each in report.findings if each.status is Status.PASS and SPOILT in each.hosts}


@pytest.mark.parametrize("name", NAMES)
def test_a_healthy_machine_passes_alone_in_a_group_and_with_its_profile(healthy, name):
    profile, has = load_profile(healthy.profile(name)), traits(load(name))
    for report in (healthy.alone(name), healthy.group(name)):
        for each in (report, judged(report, profile=profile)):
            assert [f"{spelled(finding)}: {finding.summary}" for finding in problems(each)] == []
            assert each.good_hosts == each.job.hosts
    # Silence is not enough: what the machine has was checked.
    checks = {
        "gpu.ecc": "ecc",
        "gpu.xid": "log",
        "gpu.fabric": "nvswitch",
        "gpu.remap": "amd",
        "gpu.nvlink": "xgmi",
        "rdma.register": "rdma",
        "rdma.link": "verbs",
    }
    assert passed(healthy.group(name)) >= {"gpu.count", "net.route", *(check for check in checks if has[checks[check]])}


@pytest.mark.parametrize("name", NAMES)
def test_a_healthy_machine_passes_a_gate(stage, healthy, name):
    status, said = stage.command(load(name).host, "gate", "nagios", "--profile", healthy.profile(name), "--dry-run")
    assert (status, said.partition(" - ")[0]) == (0, "PREFLIGHT OK"), said


def views(stage, healthy, name, fault):
    """Reports on the spoilt machine. Probes that the fault can't touch are not run again."""
    machine, spoilt = load(name), fault.planted_on(load(name))
    if fault.concerns_peers:
        group = stage.check(dict.fromkeys(NODES, machine) | {SPOILT: spoilt})
    else:
        seen = stage.gpu_facts(spoilt, SPOILT)

        def with_its_gpus(report):
            facts = dataclasses.replace(report.nodes[SPOILT].facts, **seen)
            return judged(report, Facts(report.facts.nodes | {SPOILT: facts}, report.measurements))

        yield "alone", with_its_gpus(healthy.alone(name))
        group = with_its_gpus(healthy.group(name))
    yield "group", group
    profile = load_profile(healthy.profile(name))
    yield "profile", judged(group, profile=profile)
    if machine.job.within == "host":
        own = Facts({SPOILT: dataclasses.replace(group.nodes[SPOILT].facts, env={})}, Measurements())
        yield "gate", judged(group, own, profile=profile, hosts=[SPOILT], env={}, passive=True, node_only=True)


@pytest.mark.parametrize(("name", "fault_name"), CELLS)
def test_a_fault_gets_its_finding_blame_and_fix(stage, healthy, name, fault_name):
    machine, fault, wrong = load(name), FAULTS[fault_name], []
    for view, report in views(stage, healthy, name, fault):
        expected, found = fault.expected(machine, view), problems(report)
        if view == "gate":
            verdict = Ledger().enter(report.findings, "boot", passes_to_recover=3)
            drained_for = [f"{verdict.check} fail node"] * (verdict.standing is Standing.FAILING)
            right = drained_for == [each for each in expected.finds if each.endswith("fail node")]
        else:
            says, fix = (re.compile(fault.spelled(text, machine), re.I) for text in (expected.says, expected.fix))
            chief = [each for each in found if spelled(each) in expected.finds[:1]]
            right = (
                {*map(spelled, found)} == {*expected.finds}
                and all(each.hosts == [SPOILT] for each in found)
                and all(says.search(each.summary) and fix.search(each.fix or "") for each in chief)
            )
        if not right or expected.unseen in passed(report):
            wrong.append(f"{view}: expected {expected.finds}, {expected.unseen or 'nothing'} unseen")
            wrong += [f"    {spelled(each)} {each.hosts}: {each.summary}; fix: {each.fix}" for each in found]
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)


def test_every_fault_is_planted_somewhere():
    assert {fault for _, fault in CELLS} == FAULTS.keys()
