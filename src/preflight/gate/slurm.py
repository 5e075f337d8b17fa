"""Draining and resuming a Slurm node."""

import os
import re
import subprocess
from dataclasses import dataclass

from preflight.gate.clock import Deadline
from preflight.gate.scheduler import Census, Hold
from preflight.gate.settings import Settings
from preflight.gate.verdict import GateError, GateVerdict
from preflight.job.inputs import quoted
from preflight.job.slurm import last_words, output_of

MARK = "preflight:"

_COMMAND_SECONDS = 5
_REASON_CHARACTERS = 200
_NO_CONFIGURATION = "cannot find slurm.conf; set slurm_conf to its path"
# A long state shows only one flag. A Slurm too old to know the complete one leaves that column empty.
_COLUMNS = "NodeList:|,StateLong:|,StateComplete:|,Gres:|,Reason:"
_REBOOTING = re.compile(r"reboot|[@^]")  # asked for, or under way


@dataclass(frozen=True)
class _Node:
    state: str
    has_gpus: bool
    reason: str

    @property
    def is_ours(self) -> bool:
        return self.reason.startswith(MARK)


class Slurm:
    took_out, let_back = "drained", "resumed"

    def __init__(self, node: str, settings: Settings, deadline: Deadline) -> None:
        self._name, self._folder, self._deadline = node, settings.slurm_bin or "", deadline
        self._conf = settings.slurm_conf

    def hold(self) -> Hold:
        """Every node asks in every round, so each asks the controller for its own record alone."""
        node = self._nodes(f"--nodes={self._name}")[self._name]
        if _REBOOTING.search(node.state):  # resuming would cancel it
            return Hold(reason_of_another="a reboot")
        if node.is_ours:
            return Hold(check=node.reason.removeprefix(MARK).strip().partition(" ")[0])
        in_service = node.reason == "none" and not node.state.startswith(("drain", "down", "fail"))
        return Hold(reason_of_another=None if in_service else node.reason)

    def census(self) -> Census:
        """A share of all nodes could be every GPU node of a cluster that has mostly CPUs."""
        nodes = self._nodes()
        alike = [node for node in nodes.values() if node.has_gpus == nodes[self._name].has_gpus]
        return Census(held=sum(node.is_ours for node in alike), nodes=len(alike))

    def may_have_work(self) -> bool:
        """A job may have been given a GPU that it hasn't opened yet. That of a Prolog or Epilog isn't running."""
        jobs = self._ask("squeue", "--all", "--noheader", f"--nodelist={self._name}", "--format=%A").split()
        own = os.environ.get("SLURM_JOB_ID") if "SLURM_SCRIPT_CONTEXT" in os.environ else None
        return any(job != own for job in jobs)

    def take_out(self, verdict: GateVerdict) -> None:
        reason = f"{MARK} {verdict.line}"[:_REASON_CHARACTERS].replace('"', "'")  # scontrol strips double quotes
        self._ask("scontrol", "update", f"NodeName={self._name}", "State=DRAIN", f"Reason={reason}")

    def release(self) -> None:
        """A drained node is also down after the reboot that repaired it, and only RESUME clears both."""
        self._ask("scontrol", "update", f"NodeName={self._name}", "State=RESUME")

    def _nodes(self, *which: str) -> dict[str, _Node]:
        lines = self._ask("sinfo", "--all", "--Node", "--noheader", f"--Format={_COLUMNS}", *which).splitlines()
        rows = [line.split("|", 4) for line in lines if line.count("|") >= 4]  # a reason may have several lines
        nodes = {name: _Node(f"{state} {flags}", "gpu" in gres, reason) for name, state, flags, gres, reason in rows}
        if self._name not in nodes:
            raise GateError(f"no Slurm partition has a node {quoted(self._name)}; give its name with --node")
        return nodes

    def _ask(self, program: str, *arguments: str) -> str:
        seconds = min(_COMMAND_SECONDS, self._deadline.left)
        try:
            return output_of([os.path.join(self._folder, program), *arguments], seconds, self._conf)
        except subprocess.TimeoutExpired as error:
            if b"cannot stat file" in (error.stderr or b""):  # it would keep looking for a minute
                raise GateError(f"{program} {_NO_CONFIGURATION}") from None
            raise GateError(f"cannot reach the Slurm controller: {program} got no answer in {seconds:.0f} s") from None
        except OSError as error:
            raise GateError(f"cannot run {program}: {error.strerror}; set slurm_bin to its folder") from None
        except subprocess.CalledProcessError as error:
            if "configuration source" in (said := last_words(error)):
                raise GateError(f"{program} {_NO_CONFIGURATION}") from None
            raise GateError(f"{program} failed: {said or f'status {error.returncode}'}") from None
