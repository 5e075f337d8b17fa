"""How often a burn-in names a planted defect, and how often it accuses a healthy node: python -m tests.burn"""

import argparse
import os
import random
import sys
from collections import Counter

from tests.lab.cluster import Lab, NodeSpec, missing

DEFECTS = ("stuck-bit", "rare-flip", "swap", "bad-word", "slow", "slowing", "wrong-sum", "hang")


def burn_in(defect, number):
    """Every other run has one process on each node, in place of one on each core."""
    culprit = f"n{random.Random(f'{defect}{number}').randint(1, 4)}" if defect != "healthy" else None
    with Lab(4, **{culprit: NodeSpec(torch={"defect": defect})} if culprit else {}) as lab:
        result = lab.check("n[1-4]", "--duration", "15s", *["--nproc-per-node", "1"] * (number % 2), command="burn-in")
    problems = [each for each in result.findings() if each["status"] in ("fail", "warn", "unknown")]
    named = {host for each in problems for host in each["hosts"]}
    judged = {each["check"] for each in result.findings(status="pass")} >= {"burn.speed", "burn.throttle"}
    is_right = named == {culprit} and result["bad_hosts"] == [culprit] if culprit else not named and judged
    said = "; ".join(f"{each['check']} {','.join(each['hosts'])}: {each['summary']}" for each in problems)
    state = f"{result['seconds']:.0f} s, load {os.getloadavg()[0]:.1f}"
    print(f"{defect} {number}: {'right' if is_right else 'WRONG'} ({state}) {said}", flush=True)
    return is_right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["healthy", *DEFECTS])
    parser.add_argument("--runs", type=int, help="of each kind; default: 20 healthy ones, and 5 of each defect")
    parser.add_argument("--first", type=int, default=0, help="the number of the first run")
    options = parser.parse_args()
    if reason := missing():
        sys.exit(reason)
    scores = {}
    for kind in options.kinds:
        runs = options.runs or (20 if kind == "healthy" else 5)
        scores[kind] = Counter(burn_in(kind, number) for number in range(options.first, options.first + runs))
    for kind, score in scores.items():
        print(f"| {kind} | {score[True]} of {score.total()} |")
    sys.exit(any(score[False] for score in scores.values()))
