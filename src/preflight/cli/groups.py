"""Sharing options between commands, which typer has no way to do."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args, get_origin

import typer

from preflight.job.options import Flag


def with_option_groups(command: Callable[..., None], only: Collection[str] | None = None) -> Callable[..., None]:
    """Replace each parameter whose type is a record by that record's fields, and rebuild it for the call."""
    declared = signature(command).parameters
    groups = {
        name: signature(parameter.annotation).parameters
        for name, parameter in declared.items()
        if dataclasses.is_dataclass(parameter.annotation) or hasattr(parameter.annotation, "__struct_fields__")
    }
    parameters = [_for_typer(parameter) for name, parameter in declared.items() if name not in groups]
    offered = (field for fields in groups.values() for field in fields.values() if only is None or field.name in only)
    parameters += [_for_typer(field) for field in offered if _is_option(field)]

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        for name, fields in groups.items():
            given = {field: value for field in fields if (value := values.pop(field, None)) is not None}
            values[name] = declared[name].annotation(**given)
        command(**values)

    return with_parameters(flattened, parameters)


def with_parameters(command: Callable[..., None], parameters: list[Parameter]) -> Callable[..., None]:
    """typer reads both the signature and the annotations."""
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def check_names(incomplete: str) -> list[str]:
    """For the shell's completion: the families and the ids, also after a comma."""
    from preflight.rules.catalogue import DOCUMENTED

    earlier = "".join(incomplete.rpartition(",")[:2])
    return list(dict.fromkeys(earlier + name for check in DOCUMENTED for name in (check.family, check.id)))


def _is_option(field: Parameter) -> bool:
    return get_origin(field.annotation) is Annotated


def _for_typer(parameter: Parameter) -> Parameter:
    is_plain = parameter.default is Parameter.empty or isinstance(parameter.default, str | int | float)
    parameter = parameter.replace(kind=Parameter.KEYWORD_ONLY, default=parameter.default if is_plain else None)
    match get_args(parameter.annotation):
        case kind, Flag(spelled="HOSTS") as flag:
            argument = typer.Argument(metavar=flag.spelled, help=flag.help)
            return parameter.replace(annotation=Annotated[kind, flag, argument])
        case kind, Flag() as flag:
            option = typer.Option(
                *flag.names(parameter.name),
                metavar=flag.metavar,
                help=flag.help,
                min=flag.least,
                max=flag.most,
                autocompletion=check_names if parameter.name in ("only", "skip") else flag.choices,
                show_default=False,
            )
            return parameter.replace(annotation=Annotated[kind, flag, option])
    return parameter


def is_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"
