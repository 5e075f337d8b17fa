import contextlib
import os
import secrets
import shutil
import signal
import sys
import traceback
from collections.abc import Mapping
from typing import Annotated, NoReturn

import typer

from preflight.agent.records.live import MARK
from preflight.agent.records.node import is_recorded
from preflight.cli import stopping
from preflight.cli.groups import is_typed, with_option_groups
from preflight.cli.help import GroupedHelp
from preflight.cli.output import OutputOptions, live_progress
from preflight.cli.streams import complain
from preflight.coordinator.entry import check_and_share
from preflight.hook.watch import REFUSED
from preflight.job.describe import Plan, describe
from preflight.job.environment import values_of
from preflight.job.inputs import CannotRun, UsageError, quoted
from preflight.job.launchers.forward import forwarding
from preflight.job.launchers.model import without_assignments
from preflight.job.options import Flag, Options
from preflight.job.placeholders import is_movable
from preflight.job.route import this_machine
from preflight.job.spec import InsideChoice
from preflight.report.model import ExitCode, Report
from preflight.watch.placement import failed_hosts, fixed_hosts
from preflight.watch.settings import WatchOptions


class RunCommand(GroupedHelp):
    """The parser drops `--`, and we need to know where it stood."""

    def parse_args(self, ctx: typer.Context, args: list[str]) -> list[str]:  # type: ignore[override]
        at = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[at + 1 :]
        return super().parse_args(ctx, args[:at])

    def collect_usage_pieces(self, ctx: typer.Context) -> list[str]:  # type: ignore[override]
        return [*super().collect_usage_pieces(ctx), "-- COMMAND"]


@with_option_groups
def run(
    context: typer.Context,
    options: Options,
    output_options: OutputOptions,
    watching: WatchOptions,
    dry_run: Annotated[bool, Flag("Only check.")] = False,
    inside: Annotated[
        InsideChoice, Flag("Also check from inside the ranks. auto: unless all of COMMAND was read.")
    ] = "auto",
) -> None:
    """Check what a launch command is about to use, then become that command.

    What it can't read in the command, it checks from inside the ranks. On a failure the job exits 125 before it trains.
    With --watch it stays beside the job, and {hosts} in COMMAND becomes the good hosts.
    """
    from preflight.cli.sequel import Sequel  # only now, so that other commands don't pay for it

    _refuse_idle_options(context, watching)
    assigned, command = without_assignments(context.meta["command"])
    if not command:
        raise UsageError("put the launch command after --, as in: preflight run -- torchrun train.py")
    if watching.watch and is_movable([*assigned.values()]):
        raise UsageError("{hosts} and {master} are filled in only in the command; put env before its NAME=VALUE")
    # What was checked is what runs, so the job gets --env too.
    env = os.environ | assigned | values_of(options.variables)
    if not shutil.which(command[0], path=env.get("PATH")):
        raise UsageError(f"{quoted(command[0])}: command not found")

    report, speaks, result = None, True, ExitCode.UNKNOWN
    sequel, invitation = None, ""
    mark = {MARK: secrets.token_hex(8)} if watching.watch else {}
    try:
        movable = watching.watch and is_movable(command)
        plan = describe(options, context.meta["command"], os.environ, movable)
        output_options.protect(options.input_files, options.hostfile, plan.launch.hostfile, log=watching.incidents)
        # An agent that we start without a login then inherits these just as a rank would.
        os.environ.update({name: value for name, value in env.items() if is_recorded(name)})
        sequel = Sequel(plan, command, output_options, "off" if dry_run else inside, mark)
        if plan.nodes_to_come:
            invitation, result = sequel.without_a_first_check(), ExitCode.OK
            if not output_options.quiet:
                complain("srun has no nodes yet, so they are checked from inside the job, without an all-reduce")
        else:
            with live_progress() as progress:
                outcome = check_and_share(sequel.plan, complain, progress, output_options.quiet, sequel.after)
            report, speaks, invitation = sequel.as_told(outcome), outcome.first_on_node, outcome.shared
            with contextlib.redirect_stdout(sys.stderr):  # standard output is the job's
                result = output_options.deliver(report) if speaks else report.exit_code
        if invitation and not watching.watch:
            own = sequel.variables(env, invitation)
            command, env = forwarding(command, env | own, list(own))
    except UsageError:
        raise
    except Exception:  # a fault of ours must not cost anyone their job
        traceback.print_exc()
        result = result or ExitCode.UNKNOWN
    if report and result is ExitCode.OK and _would_use_a_bad_host(report, plan, watching.watch):
        result = ExitCode.FAILED
    say = complain if speaks else lambda _: None
    if result is ExitCode.FAILED or (result is ExitCode.UNKNOWN and options.strict):
        say(f"the job was not started{report.because if report else ''}")
        if sequel:
            sequel.call_off()
        raise typer.Exit(REFUSED)
    if result is ExitCode.UNKNOWN:
        say(f"not everything could be checked; the job {'would start' if dry_run else 'starts'} all the same")
    if sequel and sequel.plan.peers and watching.restarts is not None:
        say("--restarts has no effect where preflight is started on every node; restarting is left to the platform")
    if dry_run:
        return
    try:
        if not (sequel and watching.watch):
            _become(command, env)
        from preflight.cli.watching import watch
        from preflight.watch.supervisor import WatchedJob

        job = WatchedJob(sequel.plan, command, env, watching, mark, inside != "off", speaks)
        raise typer.Exit(watch(job, sequel, output_options, report, invitation))
    except CannotRun:
        if sequel:
            sequel.call_off()
        raise


def _refuse_idle_options(context: typer.Context, watching: WatchOptions) -> None:
    """A config file may hold them for the runs that are watched."""
    for name in ("stall", "incidents", "on_incident"):
        if is_typed(context, name) and not watching.watch:
            raise UsageError(f"--{name.replace('_', '-')} needs --watch or --restarts")


def _would_use_a_bad_host(report: Report, plan: Plan, is_watched: bool) -> bool:
    """--need can succeed beside a failure, but only a watched command is told which hosts to use."""
    used = fixed_hosts(plan) or ([] if is_watched else [this_machine().label])
    return not failed_hosts(report).isdisjoint(used)


def _become(command: list[str], env: Mapping[str, str]) -> NoReturn:
    sys.stderr.flush()
    stopping.release()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the job would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        raise CannotRun(command, error) from None
