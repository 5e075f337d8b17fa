"""Every pattern has a sample line, and every sample leads to its advice.

In `samples/`, `## key` starts the lines for that key of the table of causes, and ` ⏎ ` stands for a line's end. The
lines follow the wording of the software that prints them, with made-up names and numbers.
"""

from collections import defaultdict
from pathlib import Path

import pytest

from preflight.explain import endings, roll_calls, setting
from preflight.explain.causes import ADVICE, advice_for
from preflight.explain.diagnose import explain_lines
from preflight.explain.patterns import Weight
from preflight.explain.signatures import SIGNATURES

CONTEXT = "context"  # lines that show no cause by themselves
# A hint counts only beside a failure that it explains.
SYMPTOMS = {
    "none": "",
    "unknown": "ncclInternalError: Internal check failed.",
    "timeout": "Timed out waiting 9000ms for recv operation to complete",
    "application": "IndexError: list index out of range",
    "unreachable": "NCCL WARN Connect to 10.1.0.2<5000> failed : No route to host",
    "rendezvous": "RendezvousTimeoutError",
    "stalled-rank": "Barrier timed out. Barrier_id: step9",
}


def read_samples():
    samples = defaultdict(list)
    for path in sorted(Path(__file__).with_name("samples").glob("*.txt")):
        for section in path.read_text().split("## ")[1:]:
            key, *lines = section.splitlines()
            samples[key] += [line.split(" ⏎ ") for line in lines]
    return samples


SAMPLES = read_samples()


def shows(sample, pattern):
    return any(pattern.cue in line.lower() and pattern.regex.search(line) for line in sample)


def test_every_pattern_has_a_sample():
    wanted = [(signature.advice, pattern) for signature in SIGNATURES for pattern in signature.patterns]
    wanted += [(CONTEXT, pattern) for module in (setting, roll_calls, endings) for pattern in module.PATTERNS]
    assert [pattern.source for key, pattern in wanted if not any(shows(each, pattern) for each in SAMPLES[key])] == []
    for _, pattern in wanted:
        assert len(pattern.cue) >= 3 and not pattern.regex.search("step 1 of 9, accuracy 0.3"), pattern


@pytest.mark.parametrize("key", [key for key in SAMPLES if key != CONTEXT])
def test_every_sample_leads_to_its_advice(key):
    def leads_there(sample):
        hints = [each for each in SIGNATURES if each.advice == key and each.weight is Weight.HINT]
        explained = {cause for hint in hints if any(shows(sample, p) for p in hint.patterns) for cause in hint.explains}
        logs = (sample, *([*sample, SYMPTOMS[cause]] for cause in SYMPTOMS if cause in explained))
        return any(
            explain_lines(log).fix in (ADVICE[key].fix, ADVICE[key].gloo_fix, advice_for(key, "amd").fix)
            for log in logs
        )

    assert [sample for sample in SAMPLES[key] if not leads_there(sample)] == []
