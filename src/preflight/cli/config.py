"""Giving a command `--config`, and defaults from the config file."""

import functools
import os
from collections.abc import Callable, Collection
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from preflight.cli.burn_in import burn_in
from preflight.cli.check import check
from preflight.cli.groups import is_typed, with_parameters
from preflight.cli.run import run
from preflight.cli.streams import complain
from preflight.job.config import Key, read_config
from preflight.job.options import Flag
from preflight.job.peers import is_a_later_rank

Handler = Callable[..., None]

# What the file says of these stays in `Configured`: hosts are a last resort, and variables lie under the flags'.
_HOSTS, _VARIABLES = ("hosts", "hostfile"), ("env", "env_file")
_HELP = (
    "Defaults for these options. Default: preflight.toml, else ~/.config/preflight/config.toml. "
    "Flags win, and --no-NAME turns a switch off."
)


@functools.cache
def config_keys() -> list[Key]:
    """All that a file may have."""
    found = {}
    for command in (check, run, burn_in):
        for name, parameter in signature(command).parameters.items():
            match get_args(parameter.annotation):
                case kind, Flag() as flag, *_:
                    found[name] = Key(name, kind, flag)
    return list(found.values())


def with_config(command: Handler, ignoring: Collection[str] = ()) -> Handler:
    """The command gets the keys that it has a parameter for."""
    keys, declared = config_keys(), signature(command).parameters
    own = [key for key in keys if key.option in declared and key.option not in ignoring]
    switches = [key for key in own if key.kind is bool]
    context_name = next((name for name in declared if declared[name].annotation is typer.Context), "context")

    @functools.wraps(command)
    def configured(config: Path | None, **values: Any) -> None:
        context = values[context_name] if context_name in declared else values.pop(context_name)
        turned_off = {key.option: False for key in switches if values.pop(f"no_{key.option}")}
        typed = {name for name in declared if is_typed(context, name)} | turned_off.keys()
        replaced = typed.union(_HOSTS if typed.intersection(_HOSTS) else ()).difference(_VARIABLES)
        found = read_config(config, keys, {key.option for key in own} - replaced)
        values |= turned_off
        if found:
            values |= {option: value for option, value in found.values.items() if option not in (*_HOSTS, *_VARIABLES)}
            if found.values and not values.get("quiet") and not is_a_later_rank(os.environ):
                complain(f"using {found.path}")
            if "hosts" in declared:
                values["configured"] = found
        command(**values)

    added = [
        _parameter(context_name, typer.Context, None),
        _parameter("config", Annotated[Path | None, typer.Option("--config", metavar="FILE", help=_HELP)], None),
        *(
            _parameter(f"no_{key.option}", Annotated[bool, typer.Option(f"--no-{key.name}", hidden=True)], False)
            for key in switches
        ),
    ]
    kept = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in declared.values()]
    return with_parameters(configured, kept + [parameter for parameter in added if parameter.name not in declared])


def _parameter(name: str, annotation: object, default: object) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
