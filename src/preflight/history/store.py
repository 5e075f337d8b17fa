"""Past runs, in SQLite.

Verdicts and faults are kept as spans of time, so a run that finds nothing new adds one row. A run is one transaction,
in the default rollback journal: a write-ahead log doesn't work on the network file systems that hold most homes.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

import msgspec
from msgspec import Struct

from preflight.analysis.findings import Status
from preflight.history.changes import changes_since, faults_of
from preflight.job.inputs import UsageError
from preflight.report.model import Report
from preflight.report.timeline import Change, Episode, Fault, History, Incident, Place, Run, Stretch

FORMAT = 1
DEFAULT_RUNS_KEPT = 25_000
_APPLICATION_ID = int.from_bytes(b"PFLT", "big")
_SQLITE_HEADER = b"SQLite format 3\0"
_LOCK_SECONDS = 60
_INCIDENTS_KEPT = 2_000
_INCIDENT = msgspec.json.Decoder(Incident)
_PLACE, _FAULT = msgspec.json.Decoder(Place), msgspec.json.Decoder(Fault)

# Times are seconds since 1970, and those of a run's start. `place` and `fault` are JSON.
_TABLES = (
    """runs (id INTEGER PRIMARY KEY, started INTEGER NOT NULL, verdict TEXT NOT NULL,
        nodes INTEGER NOT NULL, good INTEGER NOT NULL, bad INTEGER NOT NULL)""",
    """verdicts (id INTEGER PRIMARY KEY, host TEXT NOT NULL, verdict TEXT NOT NULL,
        since INTEGER NOT NULL, last_seen INTEGER NOT NULL, runs INTEGER NOT NULL, last_run INTEGER NOT NULL)""",
    """faults (id INTEGER PRIMARY KEY, place TEXT NOT NULL, fault TEXT NOT NULL,
        since INTEGER NOT NULL, last_seen INTEGER NOT NULL, ended INTEGER, last_run INTEGER NOT NULL)""",
)


class HistoryUnavailable(Exception):
    """The disk is full, the lock never came free, or the like. The message is one line."""


def check_place(path: Path) -> None:
    """Before the run. A history that is damaged or out of reach must not cost the check, and is told of afterwards."""
    if os.path.exists(path) and not path.is_file():
        raise UsageError(f"{path} is not a preflight history: it is no regular file")
    if not os.path.isdir(path.parent):
        raise UsageError(f"cannot write {path}: its folder is missing")


def is_database(path: Path) -> bool:
    """By its first bytes, so that a history that is locked, damaged or of a later format counts too."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    return False


def read(path: Path) -> History:
    if not os.path.isfile(path):
        raise UsageError(f"there is no history at {path}; `preflight check --history FILE` starts one")
    with _transaction(path, write=False) as database:
        if not _has_tables(database, path):
            return History([], [], [])
        runs = database.execute("SELECT started, verdict, nodes, good, bad FROM runs ORDER BY started, id")
        verdicts = database.execute("SELECT host, verdict, since, last_seen, runs FROM verdicts ORDER BY id")
        faults = database.execute("SELECT place, fault, since, last_seen, ended FROM faults ORDER BY since, id")
        return History(
            [Run(_time(started), Status(verdict), *counts) for started, verdict, *counts in runs],
            [
                Stretch(host, Status(verdict), _time(since), _time(last), count)
                for host, verdict, since, last, count in verdicts
            ],
            [
                Episode(_PLACE.decode(place), _FAULT.decode(fault), _time(since), _time(last), ended and _time(ended))
                for place, fault, since, last, ended in faults
            ],
            _incidents(database),
        )


def record(path: Path, report: Report, runs_kept: int = DEFAULT_RUNS_KEPT) -> list[Change]:
    """Add the run, and return its news. Of runs that overlap, only the first to get here has that news."""
    started = int(report.started.timestamp())
    with _transaction(path, write=True) as database:
        _make_tables(database, path)
        (run,) = database.execute("SELECT coalesce(max(id), 0) + 1 FROM runs").fetchone()
        counts = len(report.nodes), len(report.good_hosts), len(report.bad_hosts)
        database.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?)", (run, started, report.verdict.value, *counts))
        _record_verdicts(database, report, run, started)
        news = _record_faults(database, report, run, started)
        # By count and not by age, so that a wrong clock can't empty the history.
        database.execute("DELETE FROM runs WHERE id <= ?", (run - runs_kept,))
        database.execute("DELETE FROM verdicts WHERE last_run <= ?", (run - runs_kept,))
        database.execute("DELETE FROM faults WHERE last_run <= ?", (run - runs_kept,))
        return news


def record_incident(path: Path, incident: Incident) -> None:
    brief = _INCIDENT.decode(_json(incident))  # without a stall's stacks
    with _transaction(path, write=True) as database:
        _make_tables(database, path)
        # Made on first use and within format 1, so that the releases that don't know it can still share the file.
        database.execute("CREATE TABLE IF NOT EXISTS incidents (id INTEGER PRIMARY KEY, incident TEXT NOT NULL)")
        added = database.execute("INSERT INTO incidents VALUES (NULL, ?)", (_json(brief),))
        database.execute("DELETE FROM incidents WHERE id <= ?", ((added.lastrowid or 0) - _INCIDENTS_KEPT,))


def _incidents(database: sqlite3.Connection) -> list[Incident]:
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'incidents'").fetchone():
        return []
    return [_INCIDENT.decode(text) for (text,) in database.execute("SELECT incident FROM incidents ORDER BY id")]


def _make_tables(database: sqlite3.Connection, path: Path) -> None:
    if not _has_tables(database, path):
        for table in _TABLES:
            database.execute(f"CREATE TABLE {table}")
        database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        database.execute(f"PRAGMA user_version = {FORMAT}")


def _record_verdicts(database: sqlite3.Connection, report: Report, run: int, started: int) -> None:
    rows = database.execute("SELECT host, verdict, max(id) FROM verdicts GROUP BY host")
    latest = {(host, verdict): row for host, verdict, row in rows}
    for host, node in report.nodes.items():
        if row := latest.get((host, node.verdict.value)):
            database.execute(
                "UPDATE verdicts SET last_seen = max(last_seen, ?), runs = runs + 1, last_run = ? WHERE id = ?",
                (started, run, row),
            )
        else:
            database.execute(
                "INSERT INTO verdicts VALUES (NULL, ?, ?, ?, ?, 1, ?)",
                (host, node.verdict.value, started, started, run),
            )


def _record_faults(database: sqlite3.Connection, report: Report, run: int, started: int) -> list[Change]:
    rows, known = {}, {}
    for row, place, fault in database.execute("SELECT id, place, fault FROM faults WHERE ended IS NULL"):
        rows[_PLACE.decode(place)], known[_PLACE.decode(place)] = row, _FAULT.decode(fault)
    # A slow run must not undo what a later one saw. Times in the future came from a wrong clock, and hold nothing up.
    later = database.execute(
        "SELECT place FROM faults WHERE coalesce(ended, last_seen) BETWEEN ? AND ?", (started + 1, time.time())
    )
    overtaken = {_PLACE.decode(place) for (place,) in later}

    for place, fault in faults_of(report).items():
        if place in overtaken:
            continue
        if place in rows:
            database.execute(
                "UPDATE faults SET fault = ?, last_seen = ?, last_run = ? WHERE id = ?",
                (_json(fault), started, run, rows[place]),
            )
        else:
            database.execute(
                "INSERT INTO faults VALUES (NULL, ?, ?, ?, ?, NULL, ?)",
                (_json(place), _json(fault), started, started, run),
            )
    news = [
        change
        for change in changes_since(known, report)
        if change.kind != "unchecked" and change.place not in overtaken
    ]
    database.executemany(
        "UPDATE faults SET ended = ?, last_run = ? WHERE id = ?",
        [(started, run, rows[change.place]) for change in news if change.ends_the_fault],
    )
    return news


@contextlib.contextmanager
def _transaction(path: Path, write: bool) -> Iterator[sqlite3.Connection]:
    # A reader opens it for writing too, where it may: it is the one to roll back after a writer was killed.
    uri = f"{path.absolute().as_uri()}?mode={'rwc' if write else 'rw'}"
    try:
        database = sqlite3.connect(uri, timeout=_LOCK_SECONDS, isolation_level=None, uri=True)
        with contextlib.closing(database):
            database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield database
            database.execute("COMMIT")
    except sqlite3.OperationalError as error:
        raise HistoryUnavailable(f"cannot {'write' if write else 'read'} {path}: {error}") from None
    except UsageError:
        raise
    except (sqlite3.DatabaseError, msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
        # SQLite has no checksums, so damage may also show as a value of the wrong kind.
        raise UsageError(
            f"{path} is not a preflight history, or is damaged ({error}); move it away to start a new one"
        ) from None


def _has_tables(database: sqlite3.Connection, path: Path) -> bool:
    """False for an empty file, which a first run that was killed leaves."""
    (application,), (version,), (tables,) = (
        database.execute(query).fetchone()
        for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
    )
    if (application or tables) and application != _APPLICATION_ID:
        raise UsageError(f"{path} is not a preflight history: it is another program's database")
    if version > FORMAT:
        raise UsageError(
            f"{path} is a history of format {version}, and this preflight reads up to {FORMAT}; upgrade it"
        )
    return bool(tables)


def _time(seconds: int) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


def _json(value: Struct) -> str:
    return msgspec.json.encode(value).decode()
