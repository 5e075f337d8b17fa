"""Keeping a record of what happened to the job, and telling others. Trouble here never costs the job anything."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from preflight.history import store as history
from preflight.job.inputs import UsageError
from preflight.render.files import is_stream
from preflight.report.inspection import Inspection
from preflight.report.model import encodable, json_text
from preflight.report.timeline import Incident
from preflight.watch.process import Output
from preflight.watch.settings import WatchOptions

COMMAND_SECONDS = 30


class IncidentLog:
    def __init__(self, options: WatchOptions, history_file: Path | None, say: Callable[[str], None]) -> None:
        self._options, self._history_file, self._say = options, history_file, say
        self._commands: list[threading.Thread] = []

    def add(self, incident: Incident) -> None:
        incident = encodable(incident)
        line = msgspec.json.encode(incident) + b"\n"
        if self._options.on_incident:  # beside the next attempt, which is not to wait for a pager
            self._commands.append(threading.Thread(target=self._tell, args=[self._options.on_incident, line]))
            self._commands[-1].start()
        if path := self._options.incidents:
            try:
                with path.open("ab", buffering=0) as file:  # in one write, since several jobs may share it
                    file.write(line)
            except OSError as error:
                self._say(f"cannot write {path}: {error.strerror}")
        if self._history_file:
            try:
                history.record_incident(self._history_file, incident)
            except (history.HistoryUnavailable, UsageError) as error:
                self._say(str(error))

    def _tell(self, command: str, line: bytes) -> None:
        try:
            told = subprocess.Popen(
                command, shell=True, stdin=subprocess.PIPE, stdout=sys.stderr, start_new_session=True
            )
            told.communicate(line, COMMAND_SECONDS)
        except OSError as error:
            self._say(f"cannot run --on-incident: {error.strerror}")
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(told.pid, signal.SIGKILL)
            self._say(f"--on-incident did not end in {COMMAND_SECONDS} s, and was killed")
        else:
            if told.returncode:
                self._say(f"--on-incident failed with status {told.returncode}")

    def save_evidence(self, attempt: int, inspection: Inspection, output: Output) -> Path | None:
        """In a new folder that only the user can read. The nodes add their ranks' dumps."""
        beside = self._options.incidents
        parent = beside.parent if beside and not is_stream(beside) else Path()
        name = f"preflight-stall-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-attempt{attempt}-"
        try:
            folder = Path(tempfile.mkdtemp(prefix=name, dir=parent.absolute()))
            (folder / "inspection.json").write_text(json_text(encodable(inspection)), encoding="utf-8")
            gap = f"\n[{output.dropped_lines} lines left out]\n".encode() if output.dropped_lines else b""
            (folder / "output.log").write_bytes(output.head + gap + output.tail)
            (folder / "dumps").mkdir()
        except OSError as error:
            self._say(f"cannot save the evidence in {parent.absolute()}: {error.strerror}")
            return None
        return folder

    def close(self) -> None:
        for command in self._commands:
            command.join()
