"""The commands, and the one place where errors become exit codes."""

import importlib.metadata
import logging
import sys
import traceback
from typing import Annotated

import typer

from preflight.cli import (
    burn_in,
    check,
    checks,
    diff,
    explain,
    gate,
    history,
    inspect,
    learn,
    run,
    show,
    stopping,
    streams,
)
from preflight.cli.config import keys_of, with_config
from preflight.cli.output import complain
from preflight.job.inputs import UsageError
from preflight.report.model import ExitCode

_KEYS = keys_of(check.check, run.run, burn_in.burn_in)
_check, _run, _history = (with_config(command, _KEYS) for command in (check.check, run.run, history.history))
_learn = with_config(learn.learn, _KEYS, ignoring=["profile"])  # which may be the very file that it is to write

app = typer.Typer(
    help="Will this distributed job run on these nodes? If not, whose fault is it, and what is the fix?",
    epilog="Example: preflight check 'gpu[01-16]' --nproc-per-node 8",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command(epilog="Example: preflight check 'gpu[01-16]' --setup 'conda activate train'")(_check)
app.command(epilog="Example: preflight run -- torchrun --nproc-per-node 8 train.py", cls=run.RunCommand)(_run)
app.command(epilog="Example: preflight burn-in 'gpu[01-16]' --duration 2h -o burn-in.html")(
    with_config(burn_in.burn_in, _KEYS)
)
app.command(epilog="Example: preflight inspect --job 4242")(with_config(inspect.inspect, _KEYS))
app.command(epilog="Example: preflight explain slurm-4242.out")(explain.explain)
app.command(epilog="Example: preflight show report.json --verbose")(show.show)
app.command(epilog="Example: preflight diff yesterday.json today.json")(diff.diff)
app.command(epilog="Example: preflight history gpu07 --history history.db")(_history)
app.command(epilog="Example: preflight learn 'gpu[01-04]' > site.toml")(_learn)
app.command(cls=gate.GateCommand, epilog="Example: preflight gate slurm-health --dry-run")(gate.gate)
app.command(epilog="Example: preflight checks net.ifname")(checks.checks)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"preflight {importlib.metadata.version('cluster-preflight')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def exit_code_of(arguments: list[str]) -> int:
    output = streams.make_unfailing()
    code = _dispatch(arguments)
    sys.stdout.flush()
    if not output.error or isinstance(output.error, BrokenPipeError):  # as after `| head`
        return code
    complain(f"cannot write standard output: {output.error.strerror}")
    # A gate's exit status is its action, and a Prolog that fails drains the node.
    return code if code or arguments[:1] == ["gate"] else ExitCode.UNKNOWN


def _dispatch(arguments: list[str]) -> int:
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    try:
        return app(arguments or ["--help"], prog_name="preflight", standalone_mode=False) or ExitCode.OK
    except typer.TyperException as error:
        complain(error.format_message())
        return ExitCode.USAGE
    except UsageError as error:
        complain(str(error))
        return ExitCode.USAGE
    except Exception:
        if not stopping.requested.is_set():  # a library may have wrapped the interrupt in an error of its own
            traceback.print_exc()
            complain("internal error; this says nothing about the nodes")
        return ExitCode.UNKNOWN
