"""A healthy burn-in on GPUs, with one thing spoilt."""

import re
from html.parser import HTMLParser

import msgspec
import pytest

from preflight.agent.records.burn import Tally
from preflight.agent.records.gpu import GpuProcess, Xid
from preflight.agent.records.wire import Trouble
from preflight.facts import Breakdown, Failure
from preflight.render import html, text
from preflight.report.anonymous import anonymised
from tests.burn.scenes import burnt
from tests.facts import Scene
from tests.lab.hardware import bus_id


def devices(scene, *hosts):
    return [device for host in hosts or scene.nodes for device in scene.nodes[host].burn.devices]


def scale(device, measure, factor, start=0):
    values = device.series[measure].values
    values[start:] = [value * factor for value in values[start:]]


def crash(device, detail="killed by signal 11", kind="crashed"):
    device.stage, device.trouble, device.seconds = "load", Trouble(kind, detail), 100


def test_healthy_gpus_pass_every_check():
    report = burnt(16, gpus=8).report()
    assert [each.status for each in report.findings if each.check.startswith("burn.")] == ["pass"] * 7
    assert (report.verdict, len(report.good_hosts)) == ("pass", 16)


def test_a_check_says_nothing_of_a_burn_in_unless_it_is_asked_for_one():
    assert "burn" not in text.render(Scene(2).report(), verbose=True).plain
    assert Scene(2, only=["burn"]).said("burn.speed").summary == "runs only in preflight burn-in"


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda gpu, _: gpu.known.update(fp32=Tally(9, 9, "element 5")), "burn.correct fail"),
        (lambda gpu, _: gpu.repeated.update(bf16=Tally(9000, 1)), "burn.correct fail"),
        (lambda gpu, _: setattr(gpu.digests["softmax"], "result", "other"), "burn.correct fail"),
        (lambda gpu, _: crash(gpu), "burn.correct fail"),
        (lambda gpu, _: crash(gpu, "no answer in 35 s", "hung"), "burn.correct fail"),
        (lambda gpu, _: setattr(gpu, "memory", Tally(90, 1, "in block 3")), "burn.memory fail"),
        (lambda gpu, _: setattr(gpu, "copies", Tally(90, 1, "element 3")), "burn.copy fail"),
        (lambda gpu, _: setattr(gpu, "collectives", Tally(90, 1, "all-reduce")), "burn.collectives fail"),
        (lambda gpu, _: scale(gpu, "arithmetic", 0.83), "burn.speed fail"),
        (lambda gpu, _: scale(gpu, "arithmetic", 0.8, start=12), "burn.throttle fail"),
        (lambda gpu, _: scale(gpu, "to device", 0.5), "burn.copy warn"),
        (lambda gpu, _: scale(gpu, "memory", 0.6), "burn.copy warn"),
        (lambda _, read: read.slowdowns.update(heat=200), "burn.throttle fail"),
        (lambda _, read: read.slowdowns.update({"power brake": 3}), "burn.throttle warn"),
        (lambda _, read: read.rises.update({"uncorrectable memory errors": 1}), "burn.errors fail"),
        (lambda _, read: read.rises.update({"PCIe replays": 81}), "burn.errors warn"),
        (lambda gpu, read: (crash(gpu), read.rises.update({"uncorrectable memory errors": 2})), "burn.errors fail"),
        (lambda gpu, read: (scale(gpu, "arithmetic", 0.5), read.slowdowns.update(heat=600)), "burn.throttle fail"),
    ],
)
def test_one_fault_is_told_once_and_names_its_gpu(spoil, problem):
    scene = burnt()
    spoil(scene.last.burn.devices[1], scene.last.burn.gauges[1])
    assert scene.problems() == [f"{problem} node n3"]
    assert scene.said(problem.split()[0]).device == bus_id(1)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda gpu, _: scale(gpu, "arithmetic", 0.95),
        lambda gpu, _: scale(gpu, "arithmetic", 0.3, start=28),
        lambda gpu, _: (scale(gpu, "arithmetic", 0.4), setattr(gpu, "model", "NVIDIA A100")),
        lambda gpu, _: (setattr(gpu.digests["bf16"], "result", "other"), setattr(gpu, "build", "other")),
        lambda gpu, _: vars(gpu.digests["bf16"]).update(inputs="other", result="other"),
        lambda _, read: read.slowdowns.update(hardware=1),
        lambda _, read: read.rises.update({"corrected memory errors": 3, "PCIe replays": 80}),
    ],
)
def test_what_healthy_gpus_do_accuses_nobody(spoil):
    scene = burnt()
    spoil(scene.last.burn.devices[1], scene.last.burn.gauges[1])
    assert scene.problems() == []


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda gpu: gpu.known.update(fp32=Tally(9, 9, "element 5")), "burn.correct fail job"),
        (lambda gpu: gpu.known.update(tf32=Tally(9, 9, "element 5")), "burn.correct warn job"),
        (lambda gpu: gpu.repeated.update(bf16=Tally(90, 30)), "burn.correct fail job"),
        (crash, "burn.correct fail job"),
        (lambda gpu: scale(gpu, "arithmetic", 0.7, start=15), "burn.throttle warn job"),
        (lambda gpu: setattr(gpu, "collectives", Tally(90, 1, "all-reduce")), "burn.collectives fail link"),
        (lambda gpu: scale(gpu, "all-reduce", 3, start=15), "burn.collectives warn link"),
    ],
)
def test_what_all_gpus_do_is_no_nodes_fault(spoil, problem):
    scene = burnt()
    for device in devices(scene):
        spoil(device)
    assert scene.problems() == [f"{problem} n1,n2,n3"]


def test_two_that_disagree_accuse_neither_and_a_node_that_differs_as_a_whole_has_other_software():
    pair, many = burnt(2, gpus=1), burnt(4)
    for device in (*devices(pair, "n2"), *devices(many, "n4")):
        device.digests["fp64"].result = "other"
    assert (pair.problems(), many.problems()) == (["burn.correct unknown n1,n2"], ["burn.correct fail job n4"])


@pytest.mark.parametrize(("wrong", "blame"), [(1, "node"), (9, "job")])
def test_a_lone_gpu_is_blamed_only_for_a_known_answer_that_comes_and_goes(wrong, blame):
    scene = burnt(1, gpus=1)
    scene.last.burn.devices[0].known["fp32"] = Tally(9, wrong, "element 5")
    assert scene.problems() == [f"burn.correct fail {blame} n1"]


def test_a_lone_gpus_rate_is_no_pass_without_a_floor():
    scene = burnt(1, gpus=1)
    assert scene.said("burn.speed").status == "skip"
    assert scene.profile(floors={"burn": {"h100": {"tflops": 600}}}).said("burn.speed").status == "pass"
    floors = {"H100": {"tflops": 800}, "H": {"tflops": 1}, "A100": {"tflops": 1}}
    assert scene.profile(floors={"burn": floors}).problems() == ["burn.speed warn node n1"]


@pytest.mark.parametrize(
    ("broken", "problem"),
    [([], "fail link n1,n2,n3"), (["n2"], "fail node n2"), (["n1", "n2", "n3"], "fail job n1,n2,n3")],
)
def test_collectives_that_break_down_are_blamed_by_what_each_node_does_alone(broken, problem):
    scene = burnt()
    groups = [list(scene.nodes), *([host] for host in broken)]
    scene.measurements.burn.breakdowns = [Breakdown(hosts, 9, "timed out") for hosts in groups]
    assert scene.problems() == [f"burn.collectives {problem}"]


def test_a_gpu_that_gives_out_explains_the_collectives_that_broke_down():
    scene = burnt()
    scene.measurements.burn.breakdowns = [Breakdown(list(scene.nodes), 9, "CUDA error")]
    crash(scene.last.burn.devices[0])
    assert scene.problems() == ["burn.correct fail node n3"]


def test_only_what_was_logged_or_counted_under_load_is_told():
    scene = burnt()
    old = Xid(999, bus_id(0), 9000, "Xid 999")
    scene.nodes["n1"].kernel_log.xids = scene.nodes["n1"].burn.kernel_log.xids = [old]
    scene.nodes["n2"].burn.kernel_log.xids = [Xid(48, bus_id(1), 5000, "Xid 48")]
    scene.last.burn.counters_after["mlx5_0:1"]["symbol_error"] += 4
    assert scene.problems() == ["gpu.xid warn node n1", "burn.errors fail node n2", "burn.errors warn node n3"]


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda facts: crash(facts.burn.devices[0], "CUDA out of memory.", "error"), "ended after 100 s: CUDA out of"),
        (lambda facts: (crash(gpu := facts.burn.devices[0]), setattr(gpu, "disturbed", True)), "ended after 100 s"),
        (lambda facts: setattr(facts, "burn", None), "not measured"),
        (lambda facts: facts.nvml.gpus[1].processes.append(GpuProcess(7)), "not loaded, because GPU 1"),
    ],
)
def test_a_node_that_was_not_tested_is_neither_good_nor_bad(spoil, said):
    scene = burnt()
    spoil(scene.last)
    report = scene.report()
    assert (report.exit_code, report.good_hosts, report.bad_hosts) == (3, ["n1", "n2"], [])
    assert said in scene.said("burn.correct").summary


def test_an_interrupted_run_tells_its_faults_and_passes_nothing():
    scene = burnt()
    scene.measurements.burn.finished, scene.measurements.burn.seconds = False, 200
    scene.last.burn.devices[0].repeated["fp16"].wrong = 1
    report = scene.report()
    assert (report.bad_hosts, report.good_hosts) == (["n3"], [])
    assert scene.said("burn.speed").summary == "interrupted after 3 min of 10 min; no fault was found by then"


def test_the_terminal_ranks_the_nodes_and_keeps_the_slowest_of_many_in_sight():
    scene = burnt(30, gpus=1)
    scale(scene.nodes["n7"].burn.devices[0], "arithmetic", 0.8)
    scale(scene.nodes["n9"].burn.devices[0], "arithmetic", 1.1)
    report = scene.report()
    rows = re.findall(r"^(\d+) +(n\d+) +(\w+) +\d+ TFLOP/s", text.render(report).plain, re.M)
    assert (rows[0], rows[-1], len(rows)) == (("1", "n9", "pass"), ("30", "n7", "fail"), 20)
    assert len(re.findall(r"^\d+ +n\d+ ", text.render(report, verbose=True).plain, re.M)) == 30


def test_the_page_plots_every_gpu_marks_the_named_one_and_keeps_text_as_text():
    scene = burnt()
    scale(scene.last.burn.devices[1], "arithmetic", 0.8)
    scene.nodes["n1"].failure = Failure("died", "gone")
    scene.last.burn.gauges[0].serial = "<script>7"
    tags, parser, page = [], HTMLParser(), html.render(scene.report())
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    lines = [attributes for tag, attributes in tags if tag == "polyline"]
    named = [line for line in lines if line.get("class") == "named"]
    assert (len(lines), len(named), "<script>" in page, "&lt;script&gt;7" in page) == (6 * 5, 5, False, True)
    heights = [int(line["points"].split()[0].split(",")[1]) for line in lines[:2]]
    assert heights[1] > heights[0] + 30  # the slow node comes first, and its slow GPU lies far lower


def test_an_anonymised_burn_in_has_no_host_or_serial_and_is_judged_alike():
    scene = burnt().profile(floors={"burn": {"NVIDIA H100": {"tflops": 900}}})
    scene.measurements.burn.breakdowns = [Breakdown(["n2"], 9, "timed out")]
    result = anonymised(scene.report())
    saved = msgspec.json.encode(result.report).decode()
    assert (result.judged_alike, '"n2"' in saved, scene.last.burn.gauges[0].serial in saved) == (True, False, False)


def test_wrong_results_stand_when_their_node_is_lost_and_explain_the_collectives_of_the_others():
    scene = burnt(4)
    for device in devices(scene, *scene.nodes):
        device.collectives.wrong = 1
    devices(scene, "n2")[1].known["fp32"].wrong = 3
    scene.nodes["n2"].failure = Failure("killed", "out of memory")
    assert scene.problems() == ["node.agent fail job n2", "burn.correct fail node n2"]
    passes = [each for each in scene.report().findings if each.check.startswith("burn") and each.status == "pass"]
    assert {host for each in passes for host in each.hosts} == {"n1", "n3", "n4"}
