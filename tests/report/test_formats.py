import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from preflight.agent.records.wire import Trouble
from preflight.facts import Connection
from preflight.render import formats
from preflight.render.heat_maps import MAX_SIDE, heat_maps
from preflight.report.model import Report
from tests.facts import Scene, node
from tests.lab import hardware
from tests.lab.cluster import NodeSpec
from tests.report.scenes import MARKUP, MIDNIGHT, cut, down, large, markup, need, remap, report_at, unanswered

ROOT = Path(__file__).parents[2]


def samples(report, name):
    families = text_string_to_metric_families(formats.render(report, "prometheus"))
    found = [each for family in families for each in family.samples if each.name == f"preflight_{name}"]
    return [(*(each.labels[label] for label in sorted(each.labels)), each.value) for each in found]


def with_a_host_named_in_markup():
    scene = Scene(3)
    scene.nodes[MARKUP] = scene.last = node(4)
    scene.job.hosts.append(MARKUP)
    markup(scene)
    return scene.report()


def test_metrics_say_what_the_report_says():
    report = report_at(0, remap, cut("n1", "n2"))
    assert samples(report, "last_run_timestamp_seconds") == [(MIDNIGHT.timestamp(),)]
    assert samples(report, "node_bad") == [("n1", 0), ("n2", 0), ("n3", 0), ("n4", 1)]
    assert samples(report, "link_bad") == [("net.route", "n1", "n2", 1)]
    assert ("node", "gpu.remap", "n4", "fail", 1) in samples(report, "problem")
    assert ("gpu.remap", "pass", 3) in samples(report, "check_nodes")
    assert {("n4", "unknown", 1), ("n4", "pass", 0)} <= set(samples(report_at(0, unanswered), "node_verdict"))


def test_promtool_accepts_the_metrics_whatever_a_label_holds():
    need("promtool")
    report = with_a_host_named_in_markup()
    metrics = formats.render(report, "prometheus")
    done = subprocess.run(["promtool", "check", "metrics"], input=metrics, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert (MARKUP, 1) in samples(report, "node_bad")


@pytest.mark.parametrize(
    "arguments",
    [("check", "rules", "launcher/cron/alerts.yml"), ("test", "rules", "tests/report/data/alerts_test.yml")],
)
def test_the_alert_rules_are_valid_and_fire_when_they_should(arguments):
    need("promtool")
    done = subprocess.run(["promtool", *arguments], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_large_heat_map_keeps_its_one_bad_pair_and_its_slow_one():
    scene = large(512)
    cut("n8", "n9")(scene)
    scene.measurements.transfers[99].bytes_per_second /= 5
    connections, bandwidth, _ = heat_maps(scene.report())
    assert len(connections.labels) == MAX_SIDE
    assert sorted((cell.row, cell.column) for cell in connections.cells if cell.shade is None) == [(0, 1), (1, 0)]
    assert [cell.said.partition(":")[0] for cell in bandwidth.cells if cell.shade] == ["n100 to n101"]


def test_an_address_that_the_job_does_not_use_is_not_on_the_map():
    scene = Scene(2)
    scene.measurements.connections.append(Connection("n1", "n2", "172.17.0.1", "timeout"))
    assert [cell.shade for cell in heat_maps(scene.report())[0].cells] == [0, 0]


def test_long_names_keep_what_tells_them_apart_on_the_map():
    report = Scene(2).report().to_json().replace('"n2"', '"me@research-gpu-rack12-002.example.org"')
    assert heat_maps(msgspec.json.decode(report, type=Report))[0].labels == ["n1", "…-gpu-rack12-002"]


def hung_driver(scene):
    scene.last.nvml, scene.last.troubles = None, {"nvml": Trouble("hung", "no answer")}


def no_network(scene):
    scene.last.network, scene.last.troubles = None, {"network": Trouble("hung", "no answer")}


@pytest.mark.parametrize("fault", [down, unanswered, hung_driver, no_network])
@pytest.mark.parametrize("count", [1, 3])
def test_the_page_does_without_missing_facts(fault, count):
    report = report_at(0, fault, count=count)
    assert f"<title>{report.verdict.value.upper()}" in formats.render(report, "html")


def in_chromium(cluster, report):
    """The body as the browser built it, and its whole document as text."""
    need("chromium")
    page = cluster.folder / "report.html"
    page.write_text(formats.render(report, "html"))
    quiet = ["--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-component-update"]
    # The lab is root's, and Chromium refuses to sandbox as root.
    done = cluster.run("chromium", "--headless", "--no-sandbox", *quiet, "--dump-dom", page.as_uri(), timeout=120)
    assert done.returncode == 0, done.stderr
    body = done.stdout[done.stdout.index("<body>") : done.stdout.index("</html>")]
    return ElementTree.fromstring(body.replace("&nbsp;", " ").replace("<br>", "")), done.stdout


def words(element):
    return " ".join("".join(element.itertext()).split())


def test_chromium_shows_512_nodes_in_a_few_rows(lab):
    scene = large(512)
    remap(scene)
    body, _ = in_chromium(lab(1), scene.report())
    assert words(body.find("h1")).startswith("FAIL 1 problem on 512 nodes, 511 fit to run")
    assert "nvidia-smi --gpu-reset -i 0000:1B:00.0" in words(body.find("article"))
    assert [words(each) for each in body.findall(".//tbody/tr/th")] == ["n512", "n[1-511] 511 nodes"]
    checks = [words(each) for each in body.findall(".//thead/tr/th")]
    cells = zip(checks, body.find(".//tbody/tr"), strict=True)
    assert [check for check, cell in cells if cell.get("class") == "fail"] == ["gpu.remap"]
    assert len(body.find("div[@id='tiles']")) == 512
    assert [words(each) for each in body.findall(".//figure/h3")] == ["TCP connections", "TCP bandwidth", "RDMA"]
    assert [each for each in body.iter() if {"src", "href"} & set(each.attrib)] == []


def test_chromium_shows_a_nodes_markup_as_text(lab):
    body, document = in_chromium(lab(1), with_a_host_named_in_markup())
    assert "<title>FAIL" in document
    assert {"script", "img"}.isdisjoint(each.tag for each in body.iter())
    assert MARKUP.partition("\n")[0] in words(body.find("article"))


def test_the_schema_holds_for_real_reports(lab):
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/report.schema.json").read_text()))
    gpu_node = NodeSpec(nvml=hardware.gpus(2), sys=hardware.adapter("mlx5_0"), verbs="mlx5_0")
    checked = lab(2, gpu_node).check(
        "n1", "n2", "n1:23", "--smoke", "gloo", "--nproc-per-node", 1, "--skip", "rdma.link"
    )
    assert checked["smoke"]["passed"], checked
    for report in (checked.report, json.loads(report_at(0, remap, unanswered, cut("n1", "n2")).to_json())):
        assert [error.message for error in validator.iter_errors(report)] == [], "run make schema"
    assert not validator.is_valid(checked.report | {"verdict": "fine"})


def test_the_command_starts_without_the_formats_libraries():
    script = "import sys, preflight.cli.commands; print({'jinja2', 'prometheus_client'} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60).stdout == "set()\n"
    )
