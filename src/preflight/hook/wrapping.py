"""Standing in front of init_process_group. Whatever goes wrong here, the real one is called."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from .seat import Seat, seat_for
from .ticket import VARIABLE, Ticket
from .watch import Watch, give_up
from .window import open_window

GUARDED = "guard"  # and its options, in place of a ticket: the ranks have to start a coordinator themselves

_MARK = "_preflight"


def wrap(c10d: Any) -> None:
    original = c10d.init_process_group
    if hasattr(original, _MARK):
        return
    woken: set[int] = set()  # a process is checked once, but its forks may be ranks too

    @functools.wraps(original)
    def init_process_group(*arguments: Any, **keywords: Any) -> Any:
        watch = None
        if os.getpid() not in woken:
            woken.add(os.getpid())
            open_window()
            watch = _wake(lambda: inspect.signature(original).bind(*arguments, **keywords).arguments)
        result = original(*arguments, **keywords)
        if watch:
            watch.joined()
        return result

    setattr(init_process_group, _MARK, True)
    c10d.init_process_group = init_process_group


def _wake(read_arguments: Callable[[], Mapping[str, Any]]) -> Watch | None:
    seat = watch = None
    try:
        arguments = read_arguments()
        if VARIABLE not in os.environ or not (seat := seat_for(arguments)):
            return None
        watch = Watch(seat, *_ticket(seat, arguments))
        watch.hold()
    except Exception as error:
        give_up(seat, error)
    return watch


def _ticket(seat: Seat, arguments: Mapping[str, Any]) -> tuple[Ticket, object]:
    if not os.environ[VARIABLE].startswith(GUARDED):
        return Ticket.parse(os.environ[VARIABLE]), None
    import pkgutil  # whoever calls guard() has the whole of preflight, and Python 3.10

    agree: Callable[..., tuple[Ticket, object]] = pkgutil.resolve_name("preflight.guarding:agree_on_a_coordinator")
    return agree(seat, arguments.get("store"))
