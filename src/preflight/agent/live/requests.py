"""The agent's answers about a running job. Each module is imported late, so that a burn-in doesn't pay."""

from __future__ import annotations

from ..records import live
from ..serving import Handler
from ..survey import required


def handlers(folder: str) -> dict[type, Handler]:
    async def answer(request: object) -> object:
        from . import attempts, find, mounts, ras, watch

        if isinstance(request, live.WatchRanks):
            return await watch.watch(folder, request)
        if isinstance(request, live.AskRas):
            return await ras.ask_twice(request)
        if isinstance(request, live.TryMounts):
            return await required(lambda: mounts.try_mounts(request.pid))
        if isinstance(request, live.SaveDumps):
            return await required(lambda: attempts.save_dumps(request.attempts, request.folder))
        if isinstance(request, live.EndAttempts):
            return await required(lambda: attempts.clear(request.attempts))
        if isinstance(request, live.FindRanks) and (watched := request.watched):
            return await required(lambda: attempts.ranks_of(watched))
        return await required(find.find_ranks)

    requests = (live.FindRanks, live.WatchRanks, live.AskRas, live.TryMounts, live.SaveDumps, live.EndAttempts)
    return dict.fromkeys(requests, answer)
