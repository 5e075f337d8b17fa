"""Known answers, series, durations, and learning from a report."""

import random

import pytest
import torch
from typer.testing import CliRunner

import preflight
from preflight.agent.ranks.exact import bits_of, known_product, mistake_in
from preflight.agent.records.burn import Series
from preflight.cli.commands import app_with
from preflight.job.burn import seconds_of
from preflight.job.profile_files import load_profile
from tests.burn.scenes import burnt


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_a_known_answer_is_exact_in_any_order_and_has_its_low_bits_both_ways(dtype):
    left, right, answer = known_product(128, dtype, "cpu", seed=3)
    order = torch.randperm(128, generator=torch.Generator().manual_seed(0))
    assert mistake_in(left @ right, answer) is mistake_in(left[:, order] @ right[order], answer) is None
    for bit in range(7):
        assert 0.1 < (bits_of(answer) >> bit & 1).float().mean() < 0.9


@pytest.mark.parametrize("size", [512, 4096])
def test_the_product_of_an_ordinary_check_shows_a_stuck_low_bit(size):
    left, right, answer = known_product(size, torch.float32, "cpu")
    product = left[:70] @ right
    assert mistake_in(product, answer[:70]) is None
    bits_of(product).bitwise_and_(~1)
    assert "instead of 0x" in mistake_in(product, answer[:70])


def test_results_are_compared_as_bits():
    nan, zero = torch.tensor([float("nan")]), torch.zeros(1)
    assert mistake_in(nan, nan) is None
    assert mistake_in(-zero, zero) == "1 of 1 elements; element 0 is 0x80000000 instead of 0x00000000"


@pytest.mark.parametrize("points", [12, 25, 120])
def test_a_series_stays_short_and_keeps_its_shape(points):
    series, samples = Series(), random.Random(points).randint(5000, 9000)
    for sample in range(samples):
        series.add(sample, points)
    each = series.samples_each
    assert points // 2 <= len(series.values) <= points
    assert series.values == pytest.approx([each * (at + 0.5) - 0.5 for at in range(samples // each)], rel=0.002)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("10m", 600), ("2h", 7200), ("1h30m", 5400), (" 1.5 Hours", 5400), ("5 min", 300)],
)
def test_durations(text, seconds):
    assert seconds_of(text) == seconds


@pytest.mark.parametrize(
    ("options", "said"),
    [
        *(({"duration": text}, "with its unit") for text in ("10", "", "10ms", "-5m", "1:30:00", "1,5h", float("nan"))),
        *(({"duration": text}, "from 5s to 7d") for text in ("0s", "8d", 2)),
        ({"passive": True}, "drop --passive"),
        ({"smoke": "off"}, "drop --smoke off"),
        ({"timeout": 60}, "longer than --duration"),
        ({"nproc_per_node": 0}, "from 1 to 256"),
    ],
)
def test_wrong_options_are_refused(options, said):
    with pytest.raises(preflight.UsageError, match=said):
        preflight.burn_in(via="false", **options)


def test_a_config_file_gives_the_duration_and_its_limits_for_a_check_give_way(tmp_path):
    (tmp_path / "config.toml").write_text('duration = "2h"\ntimeout = 60\npassive = true\nvia = "false"')
    for command in ("burn-in", "check"):
        CliRunner().invoke(
            app_with(), [command, "--config", f"{tmp_path}/config.toml", "-o", f"{tmp_path}/{command}.json"]
        )
    jobs = (preflight.load_report(tmp_path / f"{command}.json").job for command in ("burn-in", "check"))
    assert [(job.burn_seconds, job.timeout, job.passive) for job in jobs] == [(7200, None, False), (None, 60, True)]


def test_a_profile_is_learnt_from_the_nodes_that_passed_and_catches_a_lone_slow_one(tmp_path):
    def slow_down(facts):
        for device in facts.burn.devices:
            device.series["arithmetic"].values = [560] * 30

    scene, lone, path = burnt(5), burnt(1), tmp_path / "burn-in.json"
    slow_down(scene.last)
    scene.nodes["n4"].nvml.gpus[0].pcie_width = 8
    path.write_text(scene.report().to_json())
    done = CliRunner().invoke(app_with(), ["learn", str(path)])
    assert (done.exit_code, "leaving out n[4-5]" in done.stderr) == (0, True), done.output
    (tmp_path / "site.toml").write_text(done.stdout)
    lone.job.profile = load_profile(str(tmp_path / "site.toml"))
    rules = lone.job.profile.rules
    assert (rules.expect.pcie_width, rules.floors.burn["NVIDIA H100"].tflops) == (16, pytest.approx(630, rel=0.03))
    assert lone.problems() == []
    slow_down(lone.last)
    assert set(lone.problems()) == {"burn.speed warn node n1"}

    scene.measurements.burn.finished = False
    path.write_text(scene.report().to_json())
    done = CliRunner().invoke(app_with(), ["learn", str(path)])
    assert (done.exit_code, done.stdout, "only 0 of 5 nodes" in done.stderr) == (1, "", True)
