"""The commands, and the one place where errors become exit codes."""

import importlib
import logging
import sys
import traceback
from collections.abc import Iterable
from typing import Annotated

import typer

from preflight.cli import stopping, streams
from preflight.cli.help import GroupedHelp
from preflight.cli.streams import complain
from preflight.job.inputs import CannotRun, UsageError
from preflight.report.model import ExitCode
from preflight.version import VERSION

# Each is the function of that name, in the module of that name. `run` is parsed by the `RunCommand` there, and so on.
EXAMPLES = {
    "check": "'gpu[01-16]' --setup 'conda activate train'",
    "run": "-- torchrun --nproc-per-node 8 train.py",
    "burn-in": "'gpu[01-16]' --duration 2h -o burn-in.html",
    "inspect": "--job 4242",
    "explain": "slurm-4242.out",
    "show": "report.json --verbose",
    "diff": "yesterday.json today.json",
    "history": "gpu07 --history history.db",
    "learn": "'gpu[01-04]' > site.toml",
    "gate": "slurm-health --dry-run",
    "checks": "rdma",
}
# Those that read the config file, with the keys that each ignores. `learn` may be writing that very profile.
_CONFIGURED = {"check": [], "run": [], "burn-in": [], "inspect": [], "history": [], "learn": ["profile"]}
_CANNOT_EXECUTE = 126  # as in a shell


def app_with(names: Iterable[str] = EXAMPLES) -> typer.Typer:
    """Importing and declaring every command would take a gate longer than its check."""
    app = typer.Typer(
        help="Will this distributed job run on these nodes? If not, whose fault is it, and what is the fix?",
        epilog="Example: preflight check 'gpu[01-16]' --nproc-per-node 8",
        callback=_options,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in names:
        module = importlib.import_module(f"preflight.cli.{name.replace('-', '_')}")
        command = getattr(module, name.replace("-", "_"))
        if name in _CONFIGURED:
            from preflight.cli.config import with_config

            command = with_config(command, ignoring=_CONFIGURED[name])
        example = f"Example: preflight {name} {EXAMPLES[name]}"
        app.command(name, epilog=example, cls=getattr(module, f"{name.title()}Command", GroupedHelp))(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"preflight {VERSION}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", "-V", help="Print the version.", callback=_print_version)
    ] = False,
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
    if arguments[:1] in ([], ["help"]):
        arguments = [*arguments[1:2], "--help"]
    try:
        app = app_with(EXAMPLES.keys() & arguments[:1] or EXAMPLES)
        return app(arguments, prog_name="preflight", standalone_mode=False) or ExitCode.OK
    except typer.TyperException as error:
        complain(error.format_message())
        return ExitCode.USAGE
    except UsageError as error:
        complain(str(error))
        return ExitCode.USAGE
    except CannotRun as error:
        complain(str(error))
        return _CANNOT_EXECUTE
    except Exception:
        if not stopping.requested.is_set():  # a library may have wrapped the interrupt in an error of its own
            traceback.print_exc()
            complain("internal error; this says nothing about the nodes")
        return ExitCode.UNKNOWN
