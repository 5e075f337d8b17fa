"""The agent's life: answer the coordinator until it goes away, then leave nothing behind."""

from __future__ import annotations

import asyncio
import functools
import json
import os
import signal
import sys
import traceback
from typing import Callable, Dict, NoReturn

from . import children, dial_back, marks, processes, program, site_check, survey, tcp
from .bootstrap import DIAL_VARIABLE, say
from .queues.holder import QueueHolder, StreamHolder
from .ranks.relay import Relay
from .records import network, node, ranks, rdma
from .records.wire import LossKind, encode_printable
from .serving import Handler, serve
from .worker import Lose

# A coordinator that is killed closes our input. This is for one that loses power or its network.
_ORPHANED_AFTER_SECONDS = 60


def main(folder: str) -> NoReturn:
    own_marks = marks.Marks()

    def leave(status: int, last_words: Callable[[], None] = lambda: None) -> NoReturn:
        try:
            children.end_all()
            own_marks.remove_at_exit()
            if "temporary" in sys.argv[1:]:
                import shutil

                shutil.rmtree(folder, ignore_errors=True)
            last_words()
        finally:
            os._exit(status)

    def lose(kind: LossKind, detail: str) -> NoReturn:
        """Said last, because the coordinator then cuts the channel."""
        leave(1, lambda: children.write_all(replies_fd, encode_printable({"lost": {"kind": kind, "detail": detail}})))

    for number in processes.FATAL_SIGNALS:
        signal.signal(number, lambda received, _: leave(128 + received))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the login ignored it, no child could be waited for
    processes.adopt_orphans()
    say("ready")
    try:
        if DIAL_VARIABLE in os.environ:
            dial_back.connect(**json.loads(os.environ.pop(DIAL_VARIABLE)))
        replies_fd = os.dup(1)
        os.dup2(2, 1)  # whatever prints must not land among the replies
        asyncio.new_event_loop().run_until_complete(_answer(folder, replies_fd, lose, own_marks))
    except Exception:
        traceback.print_exc()
        leave(1)
    leave(0)


class _Handlers(Dict[type, Handler]):
    """Those of a burn-in and of a live job are imported with their first request, so that a check doesn't pay."""

    def __init__(self, usual: dict[type, Handler], folder: str, relay: Relay) -> None:
        super().__init__(usual)
        self._folder, self._relay = folder, relay

    def __missing__(self, kind: type) -> Handler:
        from .burn import requests as burn
        from .live import requests as live

        late = {**burn.handlers(self._relay), **live.handlers(self._folder)}
        self.update({each: handler for each, handler in late.items() if each not in self})
        return late[kind]


async def _answer(folder: str, replies_fd: int, lose: Lose, own_marks: marks.Marks) -> None:
    listeners = tcp.Listeners()
    relay = Relay(folder, lose)
    queues = QueueHolder(lose)
    streams = StreamHolder(lose)
    handlers: dict[type, Handler] = {
        node.TakeSurvey: survey.Surveyor().take,
        node.AskNccl: survey.ask_nccl,
        rdma.Register: survey.register,
        node.ReadClock: survey.read_clock,
        node.ReadPath: survey.read_path,
        node.TryTempFolder: survey.try_tmp,
        node.LeaveMark: own_marks.leave,
        node.FindMarks: marks.find,
        node.RemoveMarks: own_marks.remove,
        node.FindProgram: program.find,
        node.RunSiteCheck: functools.partial(site_check.run, folder),
        rdma.OpenQueues: queues.open,
        rdma.ConnectQueues: queues.ask,
        rdma.ExerciseQueues: queues.ask,
        rdma.OpenStreams: streams.open,
        rdma.ConnectStreams: streams.connect,
        rdma.SendStreams: streams.send,
        network.Resolve: survey.resolve,
        network.AskFullName: survey.full_name,
        network.Listen: listeners.open,
        network.StopListening: listeners.close,
        network.Dial: tcp.dial,
        network.MeasureRate: tcp.measure_rate,
        ranks.ImportTorch: relay.import_torch,
        ranks.OpenStore: relay.ask,
        ranks.RunRanks: relay.ask,
        ranks.EndRound: relay.ask,
    }
    await serve(_Handlers(handlers, folder, relay), replies_fd, lambda: signal.alarm(_ORPHANED_AFTER_SECONDS))
