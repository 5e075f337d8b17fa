"""The `preflight` command, and the one place where errors become exit codes."""

import importlib.metadata
import logging
import signal
import sys
import traceback
from typing import Annotated

import typer

from preflight.cli import check, checks, diff, explain, gate, history, learn, run, show
from preflight.cli.output import complain
from preflight.job.inputs import UsageError
from preflight.report.model import ExitCode

app = typer.Typer(
    help="Will this distributed job run on these nodes? If not, whose fault is it, and what is the fix?",
    epilog="Example: preflight check 'gpu[01-16]' --nproc-per-node 8",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command(epilog="Example: preflight check 'gpu[01-16]' --setup 'conda activate train'")(check.check)
app.command(epilog="Example: preflight run -- torchrun --nproc-per-node 8 train.py", cls=run.RunCommand)(run.run)
app.command(epilog="Example: preflight explain slurm-4242.out")(explain.explain)
app.command(epilog="Example: preflight show report.json --verbose")(show.show)
app.command(epilog="Example: preflight diff yesterday.json today.json")(diff.diff)
app.command(epilog="Example: preflight history gpu07 --history history.db")(history.history)
app.command(epilog="Example: preflight learn 'gpu[01-04]' > site.toml")(learn.learn)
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


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # both leave the nodes clean
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="preflight", standalone_mode=False))
    except typer.TyperException as error:
        complain(error.format_message())
        sys.exit(ExitCode.USAGE)
    except UsageError as error:
        complain(str(error))
        sys.exit(ExitCode.USAGE)
    except Exception:
        traceback.print_exc()
        complain("internal error; this says nothing about the nodes")
        sys.exit(ExitCode.UNKNOWN)
