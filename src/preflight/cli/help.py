"""`--help` in short groups, the common options first."""

import re
from typing import Any

from typer.core import TyperCommand

_GROUPS = {
    "The job": "--job --duration --seconds --nproc-per-node --python --setup --env --env-file --backend "
    "--master-addr --master-port",
    "Starting and watching it": "--dry-run --inside --watch --restarts --stall --incidents --on-incident",
    "What to expect of the nodes": "--need --profile --gpus --min-busbw --topology --topology-label "
    "--path --shared --strict",
    "What to check": "--only --skip --passive --smoke --sweep --timeout",
    "Results": "--verbose --quiet --format --output --good-hosts --bad-hosts --history --history-runs",
    "Reaching the nodes": "--hostfile --transport --via --jump --identity --ssh-config --host-keys --srun-args "
    "--peer-timeout",
}
_PLACES = {name: (title, at) for title, names in _GROUPS.items() for at, name in enumerate(names.split())}
_FEW = 14  # options, which need no groups
_ARGUMENTS, _REST, _ALL = "Arguments", "Other options", "Options"
_RANGE = re.compile(r" +\[[\d.<=>]*x[\d.<=>]+\]$")  # an error gives it, to whoever needs it


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        shown = [(parameter, line) for parameter in self.get_params(ctx) if (line := parameter.get_help_record(ctx))]
        groups: dict[str, list[tuple[int, str, str]]] = {title: [] for title in (_ARGUMENTS, *_GROUPS, _REST, _ALL)}
        for declared, (parameter, (names, meaning)) in enumerate(shown):
            title, at = (_ALL, declared) if len(shown) <= _FEW else _PLACES.get(parameter.opts[0], (_REST, declared))
            if parameter.param_type_name == "argument":
                title, names = _ARGUMENTS, names.partition(" <list[")[0]
            groups[title].append((at, names, _RANGE.sub("", meaning)))
        for title, lines in groups.items():
            if lines:
                with formatter.section(title):
                    formatter.write_dl([line[1:] for line in sorted(lines)])

    def get_short_help_str(self, limit: int = 0) -> str:
        """The whole of its first sentence."""
        return " ".join((self.help or "").split()).partition(". ")[0].rstrip(".") + "."
