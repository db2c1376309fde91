"""Collects the options of an sbatch, srun or salloc call from its command line, variables and `#SBATCH` lines.

As in Slurm, the command line overrides variables, and variables override the script.
"""

from __future__ import annotations

from rota.model.errors import BadInput, TooLarge, quoted
from rota.slurm_syntax.errors import Usage
from rota.slurm_syntax.options import options_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping
    from typing import TypeVar

    from rota.slurm_syntax.getopt import Option

    T = TypeVar("T")

MAX_HEADER = 256 << 10  # the total length of a script's directives

_MARKS = ("#SBATCH", "#SLURM")
# sbatch reads other schedulers' directives too. These are the ones that mean the same in both.
_FOREIGN = {
    "#PBS": {"-A": "account", "-e": "error", "-N": "job-name", "-o": "output", "-q": "partition"},
    "#BSUB": {"-e": "error", "-J": "job-name", "-n": "ntasks", "-o": "output", "-q": "partition"},
}
_QUOTES = {"'": "'", '"': '"', "\u201c": "\u201d", "\u2018": "\u2019"}  # word processors put in the curly ones
_SCRIPT, _VARIABLE, _COMMAND_LINE = range(3)  # where an option was given
# The options that a variable can give, where its name is the option's in capitals after the command's prefix.
_VARIABLES = """
    account clusters constraint cpus-per-gpu error exclusive export gpus gpus-per-node gpus-per-task gres input job-name
    mem-per-cpu mem-per-gpu no-requeue open-mode output overcommit partition qos requeue reservation signal wait
    acctg-freq batch bell container core-spec delay-boot distribution get-user-env gpu-bind gpu-freq gres-flags hint
    ignore-pbs immediate mem-bind network no-bell no-kill ntasks-per-gpu power profile spread-job thread-spec
    threads-per-core use-min-nodes wait-all-nodes wckey
"""
_RENAMED = {
    "ARRAY_INX": "array",
    "BURST_BUFFER": "bb",
    "DEBUG": "verbose",
    "KILL_CMD": "kill-command",
    "MEM_PER_NODE": "mem",
    "REQ_SWITCH": "switches",
    "TIMELIMIT": "time",
}
_ONLY_FOR_SRUN = {
    "CPUS_PER_TASK": "cpus-per-task",
    "NNODES": "nodes",
    "NTASKS": "ntasks",
    "NTASKS_PER_NODE": "ntasks-per-node",
}
# srun's prefix, SLURM_, is also that of the variables that describe a job. So inside a job it reads only these.
SRUN_VARIABLES = ("SLURM_ACCOUNT", "SLURM_PARTITION", "SLURM_QOS", "SLURM_TIMELIMIT")
# The variables that give srun an option for its step, inside a job too.
STEP_VARIABLES = {
    "SLURM_BCAST": "bcast",
    "SLURM_CPU_BIND": "cpu-bind",
    "SLURM_EPILOG": "epilog",
    "SLURM_EXACT": "exact",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_LABELIO": "label",
    "SLURM_MPI_TYPE": "mpi",
    "SLURM_OVERLAP": "overlap",
    "SLURM_PROLOG": "prolog",
    "SLURM_STDERRMODE": "error",
    "SLURM_STDINMODE": "input",
    "SLURM_STDOUTMODE": "output",
    "SLURM_UNBUFFEREDIO": "unbuffered",
    "SLURM_WAIT": "wait",
    "SRUN_ERROR": "error",
    "SRUN_EXPORT_ENV": "export",
    "SRUN_INPUT": "input",
    "SRUN_OUTPUT": "output",
}


class Choice:
    """One option with its value, and where it was given."""

    def __init__(self, option: Option, layer: int, place: str = "") -> None:
        self.name, self.value = option[0], option[1] or ""
        self.layer, self.place, self.in_script = layer, place, layer == _SCRIPT
        # An empty value keeps its =, or the option would take the next word for one.
        self.word = f"--{self.name}" if option[1] is None else f"--{self.name}={self.value}"

    def say(self, text: str) -> str:
        """Return a message with the option's place, a variable or a line of the script, in front of it."""
        return f"{self.place}: {text}" if self.place else text


class Choices:
    """All the options of one call, with precedence applied. `script` is the script's name and text."""

    def __init__(
        self, command: str, options: Iterable[Option], variables: Mapping[str, str], script: tuple[str, str]
    ) -> None:
        table = options_of(command)
        typed = [Choice(option, _COMMAND_LINE) for option in options]
        if unknown := next((choice.name for choice in typed if choice.name not in table), None):
            raise BadInput(f"{command} has no option {quoted(unknown)}.")
        inherited, unread = _from_variables(command, variables)
        directives = Directives(*script, foreign=all(each.name != "ignore-pbs" for each in (*inherited, *typed)))
        self.command = command
        self.warnings = [
            *directives.warnings,
            *(f"{name} is ignored: {command} reads no such variable." for name in unread),
        ]
        self.unknown = [Choice(option, _SCRIPT, directives.place(number)) for number, option in directives.unknown]
        self._all = [
            *(Choice(option, _SCRIPT, directives.place(number)) for number, option in directives.options),
            *inherited,
            *typed,
        ]
        self._winners = {choice.name: choice for choice in self._all}

    def __contains__(self, name: str) -> bool:
        return name in self._winners

    def winners(self) -> list[Choice]:
        """Return the choice that counts for each option."""
        return list(self._winners.values())

    def last(self, *names: str) -> Choice | None:
        """Return the choice that counts among options that undo each other."""
        return next((choice for choice in reversed(self._all) if choice.name in names), None)

    def only_one(self, *names: str) -> str | None:
        """Return the name that counts among mutually exclusive options. Two from the same source are an error."""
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
        """Parse an option's value, or return None if it was not given. A plain BadInput is raised again as `fault`."""
        if not (choice := self._winners.get(name)):
            return None
        try:
            return parse(choice.value)
        except BadInput as error:
            kind = fault if type(error) is BadInput else type(error)
            raise kind(choice.say(f"Invalid --{name} specification: {error}")) from None


def step_options(variables: Mapping[str, str]) -> list[Option]:
    """Return the options that variables give to an srun's step."""
    given = [(name, variables[variable]) for variable, name in STEP_VARIABLES.items() if variables.get(variable)]
    return [option for name, value in given for option in _as_option("srun", name, value)]


def _from_variables(command: str, variables: Mapping[str, str]) -> tuple[list[Choice], list[str]]:
    """Return the options that variables give, and the names of those with the command's prefix that give none."""
    prefix = "SLURM_" if command == "srun" else f"{command.upper()}_"
    if not (given := [name for name, value in variables.items() if name.startswith(prefix) and value]):
        return [], []
    names = {**{name.upper().replace("-", "_"): name for name in _VARIABLES.split()}, **_RENAMED}
    if command == "srun":
        names.update(_ONLY_FOR_SRUN)
        in_a_job = "SLURM_JOB_ID" in variables
        given = [name for name in given if name in SRUN_VARIABLES or not in_a_job]
    known = {prefix + suffix: name for suffix, name in names.items() if name in options_of(command)}
    choices = [
        Choice(option, _VARIABLE, variable)
        for variable, name in known.items()
        if variable in given
        for option in _as_option(command, name, variables[variable])
    ]
    return choices, [name[:100] for name in given if name not in known and command != "srun"]


def _as_option(command: str, name: str, value: str) -> list[Option]:
    """Convert a variable's value to an option. An option that takes no value is set by any value but 0 or no."""
    if options_of(command).takes_value(name):
        return [(name, value)]
    return [] if value.lower() in ("0", "no") else [(name, None)]


class Directives:
    """The `#SBATCH` lines at the top of a script.

    `options` holds each option with its line's number, and `unknown` the long options that only some other Slurm may
    have. `warnings` names the lines that look like directives but are ignored.
    """

    def __init__(self, name: str, text: str, foreign: bool = True) -> None:
        self.options: list[tuple[int, Option]] = []
        self.unknown: list[tuple[int, Option]] = []
        self.warnings: list[str] = []
        self._name, self._table, self._size = name, options_of("sbatch"), 0
        lines = enumerate(text.split("\n"), 1)
        for number, line in lines:
            if line.strip()[:1] not in ("", "#"):
                self._warn_of_late_directives(line, lines)
                break
            try:
                self.options += ((number, option) for option in self._read(number, line, foreign))
            except BadInput as error:
                error.args = (f"{self.place(number)}: {error}",)
                raise

    def place(self, number: int) -> str:
        return f"{self._name}, line {number}"

    def _read(self, number: int, line: str, foreign: bool) -> list[Option]:
        if line.startswith(_MARKS):
            words = self._words(line[len("#SBATCH" if line.startswith("#SBATCH") else "#SLURM") :])
            options, stray = self._table.parse(self._known(number, words))
            if stray:
                raise Usage(f"Invalid directive found in batch script: {quoted(stray[0])}. {_hint(stray[0])}")
            return options
        if line.lstrip().startswith("#SBATCH"):
            self._warn(number, "this #SBATCH is ignored, because it is indented.")
        mark, *rest = line.split(maxsplit=2) or [""]
        if foreign and mark in _FOREIGN and line.startswith(mark):
            if len(rest) == 2 and rest[0] in _FOREIGN[mark] and len(rest[1].split()) == 1:
                return [(_FOREIGN[mark][rest[0]], rest[1].strip())]
            self._warn(number, f"this {mark} line is ignored. Write it as an #SBATCH line.")
        return []

    def _known(self, number: int, words: list[str]) -> Iterator[str]:
        """Yield the words of known options.

        Each unknown one goes to `unknown`, with the next word if that could be its value.
        """
        words = words[::-1]
        while words:
            word = words.pop()
            if not word.startswith("--") or self._table.knows(word):
                yield word
                continue
            name, equals, value = word[2:].partition("=")
            if not equals and words and not words[-1].startswith("-"):
                value = words.pop()
            self.unknown.append((number, (name, value or None)))

    def _words(self, text: str) -> list[str]:
        self._size += len(text)
        if self._size > MAX_HEADER:
            raise TooLarge(f"The directives are longer than the limit of {MAX_HEADER >> 10}K in all.")
        return split(text)

    def _warn_of_late_directives(self, first: str, lines: Iterator[tuple[int, str]]) -> None:
        """Warn of an #SBATCH line after the first command.

        Stop at a here-document, which may hold another job's script.
        """
        if "<<" in first:
            return
        for number, line in lines:
            if line.startswith("#SBATCH"):
                self._warn(number, "this #SBATCH and any below are ignored, because a command comes before them.")
            if line.startswith("#SBATCH") or "<<" in line:
                return

    def _warn(self, number: int, text: str) -> None:
        if len(self.warnings) < 10:
            self.warnings.append(f"{self.place(number)}: {text}")
        elif len(self.warnings) == 10:
            self.warnings.append(f"{self.place(number)}: this line is ignored too, and so may be others below it.")


def split(text: str) -> list[str]:
    """Split a directive into words, as sbatch does.

    Quotes group, a backslash escapes, `#` starts a comment even inside a word, and nothing is expanded.
    """
    words: list[list[str]] = []
    closing, between, chars = None, True, iter(text)
    for char in chars:
        if not closing and char == "#":
            break
        if not closing and char.isspace():
            between = True
            continue
        if between:
            words.append([])
        between = False
        if char == "\\":
            words[-1].append(next(chars, ""))
        elif char == closing:
            closing = None
        elif not closing and char in _QUOTES and (char.isascii() or words[-1][-1:] in ([], ["="])):
            closing = _QUOTES[char]
        else:
            words[-1].append(char)
    if closing:
        raise BadInput(f"A quote is opened and never closed. Add the missing {closing}.")
    return ["".join(word) for word in words]


def _hint(word: str) -> str:
    if word == "hetjob":
        return "Rota runs no heterogeneous jobs."
    if word[:1] in ("\u2013", "\u2014"):
        return "Its dash is a typographic one: type it again as --."
    return "Put quotes round a value with spaces, and no spaces round =."
