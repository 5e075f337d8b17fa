import re
from dataclasses import replace

import pytest

from tests.public.machines import MACHINES
from tests.test_manual import ROOT

# Healthy sites have these settings too, so a warning would be a false alarm there.
UNFORESEEN = (
    "soft_limit_of_1024_files_on_four_nodes",
    "too_few_threads_for_ray",
    "logind_clears_shared_memory_under_a_service",
)
# The job's own NCCL can fail in the same way, so it takes a working peer to blame the node.
LEFT_TO_THE_JOB = ("fabric_manager_restarted_without_resetting_the_gpus",)


@pytest.mark.parametrize(
    "machine",
    [pytest.param(each, id=each.stage.__name__, marks=[pytest.mark.lab] * each.in_lab) for each in MACHINES],
)
@pytest.mark.slow
def test_the_answer(machine):
    report = machine.report()
    problems = [each for each in report["findings"] if each["status"] in ("warn", "fail")]
    if machine.stage.__name__ in UNFORESEEN:
        assert (report["verdict"], problems) == ("pass", []), machine.source
    elif machine.stage.__name__ in LEFT_TO_THE_JOB:
        assert replace(machine, blames="job", at_fault=()).is_right(report), (machine.source, problems)
    else:
        assert machine.is_right(report), (machine.source, problems)


def test_the_manual_gives_this_score():
    figure = re.search(r"With those fixes, (\d+) of (\d+)", (ROOT / "docs/faults.md").read_text())
    assert (int(figure[1]), int(figure[2])) == (len(MACHINES) - len(UNFORESEEN + LEFT_TO_THE_JOB), len(MACHINES))
