"""What the checks and steps declare is true, and is all that the rest of the program knows of them."""

import ast
import dataclasses
import random
import re
from collections import Counter
from datetime import datetime, timezone
from pathlib import Path

import pytest

import preflight
from preflight.agent.records.gpu import NvmlError, Xid
from preflight.agent.records.node import PathState
from preflight.agent.records.ranks import Rank, Timing, Torch
from preflight.agent.records.wire import Trouble
from preflight.coordinator.fleet import Fleet
from preflight.coordinator.run import STEPS
from preflight.explain.causes import ADVICE
from preflight.explain.diagnose import explain_lines
from preflight.facts import NOTHING, Facts, Failure, Measurements, NodeFacts, Round, Transfer
from preflight.job.spec import Job
from preflight.judging.declare import Check, node_check
from preflight.report.build import build_report
from preflight.rules.catalogue import CHECKS
from tests.facts import Scene

FIXED = ("index", "prefix", "reached", "started")
SETTINGS = [
    *(("NCCL_DEBUG", value) for value in ("WARN", "INFO", "loud")),
    *(("CUDA_VISIBLE_DEVICES", ""), ("NCCL_SOCKET_IFNAME", "none"), ("NCCL_IB_HCA", "mlx5_0"), ("NCCL_IB_HCA", "x")),
]
SOURCES = {path: path.read_text() for path in Path(preflight.__file__).parent.rglob("*.py")}


def busy_scene():
    """With every kind of fact."""
    scene = Scene(4, smoke="nccl", nproc_per_node=1, paths=["/data"], mpi_version="4.1")
    for facts in scene.nodes.values():
        facts.torch, facts.paths = Torch(None, "2.9.0", "12.4", ["nccl"]), {"/data": PathState()}
        facts.counters = {"mlx5_0:1": {"symbol_error": 1}}
        facts.counters_later = {"mlx5_0:1": {"symbol_error": 1}}
        facts.kernel_log.xids = [Xid(13, "0000:1B:00.0", 5, "Xid 13")]
    done = {host: [Rank(0, 0, "done", timings=[Timing(8, 1)], work_seconds=1, network="IB")] for host in scene.nodes}
    scene.measurements.rounds = [Round("whole", "nccl", done)]
    scene.measurements.transfers = [
        Transfer(tried.source, tried.target, 1e9) for tried in scene.measurements.connections
    ]
    return scene


def spoil(scene, chance):
    """A few readings, connections, a variable and one part of a node."""

    def places(record):
        if isinstance(record, list):
            yield from (place for item in record for place in places(item))
        elif dataclasses.is_dataclass(record):
            for name, value in vars(record).items():
                yield from ([(record, name)] if isinstance(value, int) and name not in FIXED else places(value))

    found = list(places(list(scene.nodes.values())))
    for name in chance.sample(sorted({name for _, name in found}), 8):
        record = chance.choice([record for record, its in found if its == name])
        value = getattr(record, name)
        setattr(record, name, not value if isinstance(value, bool) else chance.choice([0, 1, 2, 79, 1 << 40]))
    for tried in chance.sample(scene.measurements.connections, chance.randint(0, 6)):
        tried.outcome = "timeout"
    scene.env(**dict(chance.sample(SETTINGS, 1)))
    host, facts = chance.choice(list(scene.nodes.items()))
    (rank,), port = scene.measurements.rounds[0].ranks[host], facts.adapters[0].ports[0]
    record, changes = chance.choice(
        [
            (facts.nvml.gpus[0], {"errors": {"nvmlDeviceGetName": NvmlError(15, "GPU is lost")}}),
            (facts.nvml, {"error": NvmlError(chance.choice([4, 9, 12, 18]), "no")}),
            (facts.nvml, {"gpus": facts.nvml.gpus[:2]}),
            (facts, {"failure": Failure(chance.choice(["died", "setup"]), "no")}),
            (facts, {"paths": {"/data": PathState("no", hung=chance.random() < 0.5)}}),
            (port, {"state": chance.choice(["DOWN", "INIT"])}),
            (rank, {"stage": chance.choice(["cuda", "init", "collectives"]), "trouble": Trouble("error", "no")}),
            (rank, {"work_correct": False}),
        ]
    )
    vars(record).update(changes)


def test_checks_keep_to_their_blames_and_ask_only_the_checks_that_they_name(monkeypatch):
    judge, judging, asked = Check.judge, [], set()

    def traced(check, cluster):
        asked.update((asker, check) for asker in judging[-1:])
        judging.append(check)
        try:
            return judge(check, cluster)
        finally:
            judging.pop()

    monkeypatch.setattr(Check, "judge", traced)
    blamed = set()
    for seed in range(150):
        scene = busy_scene()
        spoil(scene, random.Random(seed))
        blamed |= {finding.check for finding in scene.report().findings if finding.blame}  # which holds them to it
    assert len(blamed) > 25
    order = list(CHECKS.values())
    for asker, check in asked:
        assert order.index(check) < order.index(asker), (asker.id, check.id)
        # The all-reduce takes only nodes that are fit, so it asks every check.
        assert check in (*asker.after, *asker.consults) or "all_reduce" in asker.needs, (asker.id, check.id)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize("fact", ["context", "nccl_files", "network", "host", "gpu_bus", "nvml", "adapters", "disks"])
def test_a_fact_that_is_missing_breaks_no_rule_and_accuses_nobody(fact, backend):
    scene = busy_scene()
    scene.job.backend = backend
    setattr(scene.last, fact, None)
    scene.last.troubles[fact] = Trouble("crashed", "killed by signal 9")
    assert [problem for problem in scene.problems() if problem.split()[1] == "fail" or "node n" in problem] == []


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_a_check_says_the_same_with_only_the_facts_that_it_needs(check):
    def said(facts):
        findings = build_report(scene.job, facts, datetime.now(timezone.utc), 1).findings
        return [(finding.status, finding.summary, finding.hosts) for finding in findings if finding.check == check.id]

    scene = busy_scene()
    scene.job.only = [check.id]
    whole = scene.report().facts
    wanted = Fleet(scene.job, [], None, "ssh", print).wanted | {"transport", "reached", "started"}
    wanted |= {"rounds"} if "torch" in wanted else set()
    nodes = {
        host: NodeFacts(**{name: fact for name, fact in vars(node).items() if name in wanted})
        for host, node in whole.nodes.items()
    }
    measured = {name: getattr(whole.measurements, name) for name in wanted & set(Measurements.__struct_fields__)}
    assert said(Facts(nodes, Measurements(**measured))) == said(whole)


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_a_step_adds_each_need_and_disturbs_no_more_than_the_check_admits(check):
    for fact in check.needs:
        steps = [step for step in STEPS if fact in step.adds]
        assert steps, fact
        assert all(step.disturbs in check.disturbs for step in steps), fact


def test_passive_checks_and_gates_run_only_what_disturbs_nothing():
    passive = {check for check in CHECKS.values() if not check.left_out(Job(hosts=[], passive=True))}
    assert {check.disturbs for check in passive} == {NOTHING}
    assert {
        check.id for check in CHECKS.values() if check not in passive and check.family not in ("smoke", "burn")
    } == {*("gpu.busy", "gpu.cuda", "gpu.compute", "net.bandwidth", "net.rendezvous", "net.switch", "rdma.bandwidth")}
    with pytest.raises(TypeError, match="disturbs"):
        node_check("gpu.heat", "Hot?", blames=[], needs=[])


def test_no_check_id_is_spelled_outside_its_declaration():
    trees = map(ast.parse, SOURCES.values())
    texts = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    assert Counter(text for text in texts if text in CHECKS) == Counter(list(CHECKS))


def test_no_two_classes_share_a_name():
    names = Counter(name for source in SOURCES.values() for name in re.findall(r"^class ([A-Z]\w+)", source, re.M))
    assert [name for name, times in names.items() if times > 1] == []


@pytest.mark.parametrize("check", ["gpu.ecc", "host.limits", "net.route"])
def test_a_rule_that_raises_loses_only_itself(check, monkeypatch):
    scene = Scene(3, gpus=8)
    before = scene.report()
    monkeypatch.setattr(CHECKS[check], "rule", lambda *_: 1 / 0)
    after = build_report(scene.job, before.facts, before.started, 1)
    (lost,) = (finding for finding in after.findings if finding not in before.findings)
    assert (lost.check, lost.status, lost.hosts) == (check, "unknown", ["n1", "n2", "n3"])
    assert "ZeroDivisionError" in lost.summary
    assert (after.bad_hosts, len(after.findings)) == (before.bad_hosts, len(before.findings))


@pytest.mark.parametrize(
    ("error", "blame"),
    [
        ("The NVIDIA driver on your system is too old (found version 11040)", "job"),
        ("CUDA driver version is insufficient for CUDA runtime version", "job"),
        ("Error 803: system has unsupported display driver / cuda driver combination", "job"),
        ("Error 804: forward compatibility was attempted on non supported HW", "job"),
        ("Found no NVIDIA driver on your system", "job"),
        ("CUDA error: no kernel image is available for execution on the device", "job"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "job"),
        ("Error 802: system not yet initialized", "node"),
        ("CUDA error: contained ECC error encountered", "node"),
        ("CUDA error: uncorrectable ECC error encountered", "node"),
        ("CUDA error: uncorrectable NVLink error detected during the execution", "node"),
    ],
)
def test_a_check_and_explain_agree_on_an_error(error, blame):
    scene, error = busy_scene(), f"RuntimeError: {error}"
    scene.measurements.rounds[0].ranks["n4"] = [Rank(0, 0, "cuda", trouble=Trouble("error", error))]
    finding, explanation = scene.said("gpu.cuda"), explain_lines([error])
    assert (finding.blame, explanation.blame, finding.fix) == (blame, blame, explanation.fix)


def test_the_drivers_own_word_outweighs_what_the_job_made_of_it():
    log = ["RuntimeError: Error 804: forward compatibility was attempted on non supported HW"]
    explanation = explain_lines([*log, "Failed to initialize NVML: Driver/library version mismatch"])
    assert (explanation.cause, explanation.blame, explanation.fix) == ("driver", "node", ADVICE["driver/upgraded"].fix)


# No check can know how long a job will take.
FORESEEABLE = [key for key, advice in ADVICE.items() if advice.blame in ("node", "link", "job") and key != "stopped"]


@pytest.mark.parametrize("key", FORESEEABLE)
def test_a_check_foresees_each_cause_and_can_blame_as_the_table_does(key):
    foreseeing = [check for check in CHECKS.values() if key.partition("/")[0] in check.foresees]
    assert any(ADVICE[key].blame in check.blames for check in foreseeing)
