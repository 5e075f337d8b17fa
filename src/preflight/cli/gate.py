import os
import re
import socket
import time
import traceback
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from msgspec import Struct, structs

from preflight.cli.groups import with_option_groups
from preflight.cli.help import GroupedHelp
from preflight.cli.streams import complain
from preflight.gate import clock, driver
from preflight.gate.consumers import CONSUMERS, log, tell
from preflight.gate.run import GateRun, no_verdict
from preflight.gate.settings import (
    LONGEST_TIMEOUT,
    SHORTEST_TIMEOUT,
    SITE_FILE,
    GateSmoke,
    Kind,
    Settings,
    load_settings,
)
from preflight.gate.verdict import GateError
from preflight.job.inputs import UsageError, quoted
from preflight.job.options import Flag, OnlyOption, ProfileOption, SkipOption

_LONGEST_PAUSE = 86400


class GateCommand(GroupedHelp):
    """Exit status 2 for a mistyped flag would drain the node from a Prolog, and be CRITICAL to Nagios."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        kind = next((word for word in args if word in get_args(Kind)), None)
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            if kind is None:
                raise UsageError(" ".join(error.format_message().split())) from None
            raise typer.Exit(_wrong_usage(kind, error.format_message())) from None  # type: ignore[arg-type]


class GateOptions(Struct):
    config: Annotated[Path | None, Flag(f"Default: {SITE_FILE}. Flags win.", "FILE")] = None
    profile: ProfileOption = None
    only: OnlyOption = []
    skip: SkipOption = []
    smoke: Annotated[GateSmoke | None, Flag("nccl adds a one-node all-reduce when the node is idle.")] = None
    python: Annotated[str | None, Flag("An interpreter that has torch.", "COMMAND")] = None
    dry_run: Annotated[bool, Flag("Say what would be done, and change nothing.")] = False
    timeout: Annotated[float | None, Flag("The consumer's time limit, if you changed it.", "SECONDS")] = None
    node: Annotated[str | None, Flag("Default: $SLURMD_NODENAME, $NODE_NAME or the host's name.", "NAME")] = None
    every: Annotated[float | None, Flag("kubernetes: keep checking, for a DaemonSet.", "SECONDS")] = None
    after_reset: Annotated[bool, Flag("The GPUs have been reset: the Xids logged so far count no more.")] = False

    def check_for(self, kind: Kind) -> None:
        if self.timeout is not None and not SHORTEST_TIMEOUT <= self.timeout <= LONGEST_TIMEOUT:
            raise UsageError(f"--timeout takes {SHORTEST_TIMEOUT} to {LONGEST_TIMEOUT} seconds")
        if self.every is not None and not 1 <= self.every <= _LONGEST_PAUSE:
            raise UsageError(f"--every takes 1 to {_LONGEST_PAUSE} seconds")
        if self.every and kind != "kubernetes":
            raise UsageError(f"--every is for kubernetes; {kind} is started again by its consumer")
        if self.every and self.after_reset:
            raise UsageError("--after-reset is for a single run; drop --every")

    def settings(self) -> Settings:
        flags = {name: value for name in Settings.__struct_fields__ if (value := getattr(self, name, None))}
        return structs.replace(load_settings(self.config), **flags)

    def node_name(self, kind: Kind) -> str:
        host = socket.gethostname()
        if kind.startswith("slurm"):
            name = self.node or os.environ.get("SLURMD_NODENAME") or host.partition(".")[0]
        else:
            name = self.node or os.environ.get("NODE_NAME") or host.lower()
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name):
            raise UsageError(f"{quoted(name)} is not the name of one node")
        return name


@with_option_groups
def gate(
    options: GateOptions,
    kind: Annotated[Kind, typer.Argument(metavar="KIND", help="Who is asking.")],
) -> None:
    """Check this node for a scheduler or a monitor, without disturbing its jobs.

    Only a failure that is blamed on the node drains or taints it, and it comes back after that check has passed
    three runs in a row. npd and nagios only print, and exit as those expect.
    """
    try:
        options.check_for(kind)
        started_with = driver.loaded_version()
        status = _round(kind, options, start=clock.our_start())
        while options.every:
            time.sleep(options.every)
            # A pod keeps the driver's libraries that it started with, and would blame the node for the mismatch.
            if "KUBERNETES_SERVICE_HOST" in os.environ and driver.loaded_version() not in (None, started_with):
                status = tell(kind, no_verdict("a new driver was loaded; ending, to be restarted with it"), Settings())
                break
            status = _round(kind, options, start=clock.now())
    except UsageError as error:
        status = _wrong_usage(kind, str(error))
    raise typer.Exit(status)


def _round(kind: Kind, options: GateOptions, start: float) -> int:
    """The settings are read each time, so that a loop follows its ConfigMap."""
    settings = Settings()

    def within(limit: float | None) -> clock.Deadline:
        return clock.Deadline(start, limit or CONSUMERS[kind].limit_seconds)

    def out_of_time() -> int:
        return tell(kind, no_verdict("the gate ran out of time"), settings)

    try:
        with within(options.timeout).enforced(out_of_time):
            settings = options.settings()
        deadline = within(settings.timeout)
        with deadline.enforced(out_of_time):
            node = options.node_name(kind)
            outcome = GateRun(kind, node, settings, deadline, bool(options.every), options.after_reset).run()
    except UsageError:
        raise
    except GateError as error:
        outcome = no_verdict(str(error))
    except Exception as error:
        traceback.print_exc()
        outcome = no_verdict(f"internal error, which says nothing about the node: {error!r}")
    return tell(kind, outcome, settings)


def _wrong_usage(kind: Kind, message: str) -> int:
    if kind in ("npd", "nagios"):  # they read only standard output
        tell(kind, no_verdict(message), Settings())
    else:
        complain(message)
        log(kind, message)
    return CONSUMERS[kind].usage
