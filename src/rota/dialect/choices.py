"""What someone chose, by Slurm's precedence: the command line, then variables, then the script."""

from __future__ import annotations

from rota.dialect.directives import Directives
from rota.dialect.options import options_of
from rota.model.errors import BadInput, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import TypeVar

    from rota.dialect.getopt import Option

    T = TypeVar("T")

_SCRIPT, _VARIABLE, _COMMAND_LINE = range(3)
# The options that a variable can give, where its name is the option's in capitals after the command's prefix.
_VARIABLES = """
    account clusters constraint cpus-per-gpu error exclusive export gpus gpus-per-node gpus-per-task gres input job-name
    mem-per-cpu mem-per-gpu no-requeue open-mode output overcommit partition qos requeue reservation signal wait
"""
_RENAMED = {"ARRAY_INX": "array", "MEM_PER_NODE": "mem", "TIMELIMIT": "time"}
# srun's prefix is that of the variables that describe a job, so it takes only those that no job sets.
_SRUN_VARIABLES = ("SLURM_ACCOUNT", "SLURM_PARTITION", "SLURM_QOS", "SLURM_TIMELIMIT")


class Choice:
    def __init__(self, option: Option, layer: int, place: str = "") -> None:
        self.name, self.value = option[0], option[1] or ""
        self.layer, self.place = layer, place
        # An empty value keeps its =, or the option would take the next word for one.
        self.word = f"--{self.name}" if option[1] is None else f"--{self.name}={self.value}"

    def say(self, text: str) -> str:
        return f"{self.place}: {text}" if self.place else text


class Choices:
    """`script` is its name and text."""

    def __init__(
        self, command: str, options: Iterable[Option], variables: Mapping[str, str], script: tuple[str, str]
    ) -> None:
        table = options_of(command)
        typed = [Choice(option, _COMMAND_LINE) for option in options]
        if unknown := next((choice.name for choice in typed if choice.name not in table), None):
            raise BadInput(f"{command} has no option {quoted(unknown)}.")
        directives = Directives(*script, foreign=all(each.name != "ignore-pbs" for each in typed))
        self.command, self.warnings = command, directives.warnings
        self.unknown = [Choice(option, _SCRIPT, directives.place(number)) for number, option in directives.unknown]
        self._all = [
            *(Choice(option, _SCRIPT, directives.place(number)) for number, option in directives.options),
            *(choice for choice in _from_variables(command, variables) if choice.name in table),
            *typed,
        ]
        self._winners = {choice.name: choice for choice in self._all}

    def __contains__(self, name: str) -> bool:
        return name in self._winners

    def winners(self) -> list[Choice]:
        return list(self._winners.values())

    def last(self, *names: str) -> Choice | None:
        """Of options that undo each other, the one that counts."""
        return next((choice for choice in reversed(self._all) if choice.name in names), None)

    def only_one(self, *names: str) -> str | None:
        """Of options that exclude each other, the one that counts. Two in the same place are an error."""
        if not (winner := self.last(*names)):
            return None
        for other in self._all:
            if other.name in names and other.name != winner.name and other.layer == winner.layer:
                raise BadInput(winner.say(f"--{other.name} and --{winner.name} are mutually exclusive."))
        return winner.name

    def text(self, name: str) -> str | None:
        choice = self._winners.get(name)
        return choice.value if choice else None

    def read(self, name: str, parse: Callable[[str], T], fault: type[BadInput] = BadInput) -> T | None:
        if not (choice := self._winners.get(name)):
            return None
        try:
            return parse(choice.value)
        except BadInput as error:
            kind = fault if type(error) is BadInput else type(error)
            raise kind(choice.say(f"Invalid --{name} specification: {error}")) from None


def _from_variables(command: str, variables: Mapping[str, str]) -> list[Choice]:
    if not variables:
        return []
    prefix = "SLURM_" if command == "srun" else f"{command.upper()}_"
    names = {**{name.upper().replace("-", "_"): name for name in _VARIABLES.split()}, **_RENAMED}
    return [
        Choice((name, variables[variable]), _VARIABLE, variable)
        for variable, name in ((prefix + suffix, name) for suffix, name in names.items())
        if variables.get(variable) and (command != "srun" or variable in _SRUN_VARIABLES)
    ]
