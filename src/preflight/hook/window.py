"""A rank shows its own stack and flight recorder, for an agent that may not read its memory.

A thread sleeps on a socket that has no file. It answers one word for each connection, and only to the rank's own user
and to root. `agent/live/window.py` is the other end.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import socket
import struct
import sys
import threading
import time
from typing import Any

ADDRESS = "\0preflight-rank-{pid}"
_CREDENTIALS = struct.Struct("iII")
_SECONDS = 5
_DUMPERS = ("_dump_nccl_trace", "_dump_fr_trace")  # NCCL's recorder, and Gloo's


def open_window() -> None:
    with contextlib.suppress(OSError, RuntimeError):  # the job matters more
        listener = socket.socket(socket.AF_UNIX)
        listener.settimeout(None)  # whatever default the program has set
        listener.bind(ADDRESS.format(pid=os.getpid()))
        listener.listen()
        rank_thread = threading.get_ident()
        threading.Thread(target=_serve, args=[listener, rank_thread], name="preflight-window", daemon=True).start()


def _serve(listener: socket.socket, rank_thread: int) -> None:
    answers = {b"stack": lambda: _stack(rank_thread), b"calls": _calls, b"dump": _dump}
    with contextlib.suppress(OSError):  # the program has closed our socket
        while True:
            with listener.accept()[0] as caller, contextlib.suppress(Exception):
                credentials = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(credentials)[1] in (0, os.geteuid()):
                    caller.settimeout(_SECONDS)
                    caller.sendall(answers[caller.recv(16)](), socket.MSG_NOSIGNAL)
                caller.shutdown(socket.SHUT_RDWR)  # a fork may hold it open


def _stack(thread: int) -> bytes:
    # A thread that runs Python gives the GIL back only after a whole switch interval.
    before = time.perf_counter()
    time.sleep(1e-4)
    holds_gil = time.perf_counter() - before >= sys.getswitchinterval()
    frames, frame = [], sys._current_frames().get(thread)
    while frame:
        code = frame.f_code
        frames.append((code.co_filename, frame.f_lineno or 0, getattr(code, "co_qualname", code.co_name)))
        frame = frame.f_back
    return json.dumps([frames, holds_gil]).encode()


def _recorders(with_stacks: bool) -> list[tuple[bytes, list[dict[str, Any]]]]:
    c10d = sys.modules["torch"]._C._distributed_c10d
    dumps = [getattr(c10d, name)(includeStackTraces=with_stacks) for name in _DUMPERS if hasattr(c10d, name)]
    return [(dump, entries) for dump in dumps if (entries := pickle.loads(dump).get("entries"))]


def _calls() -> bytes:
    """As JSON, since the agent may be root and must unpickle nothing of ours."""
    return json.dumps([entry for _, entries in _recorders(False) for entry in entries]).encode()


def _dump() -> bytes:
    """The rank's number on a line, and then torch's own dump."""
    return b"%d\n" % sys.modules["torch"].distributed.get_rank() + _recorders(True)[0][0]
