"""One run of the job, from its launch to its end or to a stall that is to end it."""

import asyncio
import contextlib
import re
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from preflight.agent.live import attempts
from preflight.coordinator.entry import vetted
from preflight.coordinator.inspect import Sighting, look_at
from preflight.explain.causes import ADVICE, cause_of
from preflight.explain.diagnose import explain_logs
from preflight.explain.line_filter import BLOCK_BYTES
from preflight.explain.model import Evidence, Explanation
from preflight.hook.watch import REFUSED
from preflight.job.describe import Plan
from preflight.rules.catalogue import checks_that_foresee
from preflight.watch.footprint import Footprint
from preflight.watch.lookout import Lookout
from preflight.watch.placement import still_allocated
from preflight.watch.policy import Mishap
from preflight.watch.process import Heard, JobProcess, Output, exit_code_of

EndsIt = Callable[[Mishap, Sighting], bool]

_SRUNS_LAST_WORDS = re.compile(rb"srun: (?:(?P<from_outside>Job step aborted)|error: |.{0,40}Terminating )")


@dataclass
class Attempt:
    process: JobProcess
    plan: Plan | None  # the nodes that can be looked at
    footprint: Footprint
    stall_seconds: float
    say: Callable[[str], None]
    _began: float = field(default_factory=time.monotonic)

    async def attend(self, heard: Heard, ends_it: EndsIt) -> Mishap | None:
        """None when the job has exited. `ends_it` is told of each stall once."""
        self.footprint.begin()
        with self.process.running(heard) as exited:
            exiting = asyncio.ensure_future(exited.wait())
            looking = asyncio.ensure_future(self._keep_looking(heard, ends_it))
            tasks = (exiting, looking, asyncio.ensure_future(self.footprint.follow(self.process.pid)))
            await asyncio.wait(tasks[:2], return_when=asyncio.FIRST_COMPLETED)
            stalled = None if exiting.done() else looking.result()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        return stalled

    async def _keep_looking(self, heard: Heard, ends_it: EndsIt) -> Mishap:
        lookout, told, said = Lookout(self.stall_seconds, time.monotonic()), False, set()
        while True:
            if (silence := self.process.silence()) is None or heard.of_the_end:
                lookout.saw_nothing(time.monotonic())
            if (left := lookout.due_in(time.monotonic(), silence or 0)) > 0:
                await asyncio.sleep(left)
                continue
            try:
                sighting = await self._look(lookout.sample_seconds)
                seen = sighting.inspection
                if lookout.confirms(sighting, time.monotonic(), self.process.silence() or 0):
                    if not told and ends_it(mishap := self._of_stall(sighting), sighting):
                        return mishap
                    told = True
                    continue
                told &= seen.state in ("stuck", "unknown", "none")
                doubt = seen.summary if seen.state in ("unknown", "none") else None
                kind: object = seen.state
            except Exception as error:  # our trouble is not the job's
                lookout.saw_nothing(time.monotonic())
                doubt, kind = str(error), type(error)
            if doubt and (silence or 0) >= self.stall_seconds and kind not in said:
                said.add(kind)
                self.say(f"the job is silent, and is left alone because no stall can be confirmed: {doubt}")

    async def _look(self, seconds: float) -> Sighting:
        if not self.plan:
            raise LookupError("its nodes are not known; start preflight inside the allocation")
        hosts, slurm_job = self.plan.job.hosts, self.footprint.slurm_job
        allocated = await asyncio.to_thread(still_allocated, hosts, slurm_job)
        plan = self.plan.on(allocated or hosts, need=None)
        return await look_at(vetted(plan.job), plan.access, seconds, None, watched=self.footprint.now)

    def end_here(self) -> None:
        """Every process of the job on this machine."""
        attempts.end(self.footprint.now(), [self.process.pid] * (self.process.returncode is None))

    def _of_stall(self, sighting: Sighting) -> Mishap:
        seen, hosts = sighting.inspection, self.plan.job.hosts if self.plan else []
        worked = time.monotonic() - self._began - (seen.waited_seconds or self.stall_seconds)
        mishap = Mishap(seen, None, worked, seen.where, sighting.lost, culprits=seen.hosts)
        if mishap.lacks_a_rank:
            mishap.heed(_explain(self.process.output(), 0))
        mishap.weigh([each for each in seen.findings if set(each.hosts) <= set(sighting.lost)], hosts)
        return mishap

    def of_failure(self, labels_of: Callable[[list[str]], list[str]]) -> Mishap:
        returncode = self.process.returncode or 0
        output = self.process.output()
        found = _explain(output, returncode)
        return Mishap(found, returncode, time.monotonic() - self._began, culprits=labels_of(found.hosts))


def _explain(output: Output, returncode: int) -> Explanation:
    kept = output.head + output.tail
    blocks = (kept[at : at + BLOCK_BYTES].replace(b"\0", b"") for at in range(0, len(kept), BLOCK_BYTES))
    found = explain_logs([("output", blocks)])
    found.evidence, found.survived = _renumbered(found.evidence, output), _renumbered(found.survived, output)
    if not found.found_cause:
        found.cause, found.summary = "unknown", f"{_ending(returncode)}, and its output does not show why"
        found.fix = "see that the errors of all ranks reach its output, and set PYTHONFAULTHANDLER=1"
        if key := _launchers_reason(kept, returncode):
            advice = ADVICE[key]
            found.cause, found.blame, found.summary, found.fix = cause_of(key), advice.blame, advice.summary, advice.fix
    found.checks = checks_that_foresee(found.cause)
    return found


def _launchers_reason(kept: bytes, returncode: int) -> str | None:
    if exit_code_of(returncode) == REFUSED:
        return "launcher/refused"
    # Under srun --output, Slurm's CANCELLED goes to the files. All we see is a step that ends before any task has.
    first = _SRUNS_LAST_WORDS.search(kept)
    return "stopped/cancelled" if first and first["from_outside"] else None


def _ending(returncode: int) -> str:
    with contextlib.suppress(ValueError):
        return f"the job was ended by {signal.Signals(-returncode).name}"
    return f"the job exited with status {exit_code_of(returncode)}"


def _renumbered(quotes: list[Evidence], output: Output) -> list[Evidence]:
    return [Evidence(quote.file, output.line_number(quote.line), quote.text) for quote in quotes]
