"""A running step, seen from srun: input and signals go to the tasks, and output and exits come back."""

from __future__ import annotations

import signal
from functools import partial

from rota.cli.terminals import read_input, window
from rota.slurm_syntax.logs import cancelled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.slurm.steps.connections import SupervisorConnection
    from rota.cli.slurm.steps.output import Output
    from rota.client.calls import Json
    from rota.node.reactor import Callback, Reactor

_PASSED_ON = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGCONT)
_KILLED = (128 + signal.SIGKILL, int(signal.SIGKILL))


class Relay:
    """`nodes` has the name of each task's node, by rank. `step` is like `1000.0`."""

    def __init__(self, reactor: Reactor, step: str, nodes: dict[int, str], output: Output) -> None:
        self._reactor, self._step, self._nodes, self._output = reactor, step, nodes, output
        self._keepers: dict[SupervisorConnection, set[int]] = {}  # with the ranks that have yet to exit
        self._hungry: set[SupervisorConnection] = set()  # those with a task that reads srun's input
        self._eating: set[SupervisorConnection] = set()
        self._statuses: list[tuple[int, int | None]] = []
        self._interrupted = self._aborted = False
        self.kill_on_bad_exit = False
        self.wait = 0  # how long the other tasks may outlast the first, where that is limited
        output.outbox.on_change = self._keep_pace

    def catch_signals(self) -> None:
        """One that this process was told to ignore, as by nohup, stays so."""
        handlers: dict[int, Callback] = {signal.SIGTERM: self._stop, signal.SIGINT: self._interrupt}
        handlers.update({number: partial(self.signal, number) for number in _PASSED_ON})
        for number, handler in handlers.items():
            if signal.getsignal(number) != signal.SIG_IGN:
                self._reactor.on_signal(number, handler)
        self._reactor.on_signal(signal.SIGWINCH, lambda: self._tell(op="resize", window=window()))

    def add(self, keeper: SupervisorConnection, tasks: list[Json]) -> None:
        self._keepers[keeper] = {task["rank"] for task in tasks}
        if any(task["fed"] for task in tasks):
            self._hungry.add(keeper)
        keeper.caller.on_close = partial(self._on_lost, keeper)
        keeper.listen(partial(self._hear, keeper))

    def run(self) -> tuple[int, int | None]:
        """The highest exit code, with its signal."""
        self._want_input()
        self._reactor.run(until=lambda: not (self._keepers or self._output.outbox.behind))
        self._reactor.on_readable(0, None)
        return max(self._statuses, key=lambda status: status[0])

    def signal(self, number: int, everyone: bool = False) -> None:
        """To the tasks, or to `everyone` that they have started too."""
        self._tell(op="signal", number=number, everyone=everyone)

    def time_out(self) -> None:
        self._output.write(0, True, cancelled(f"STEP {self._step}", self._nodes[0], timeout=True))
        self._stop()

    def _stop(self) -> None:
        self._tell(op="stop")

    def _interrupt(self) -> None:
        self.signal(signal.SIGKILL if self._interrupted else signal.SIGINT, everyone=True)  # as a terminal does
        self._interrupted = True

    def _tell(self, **message: object) -> None:
        for keeper in self._keepers:
            keeper.send(message)

    def _keep_pace(self) -> None:
        """While nobody takes the output, the keepers hold it, and then the tasks wait."""
        for keeper in self._keepers:
            keeper.caller.listen(not self._output.outbox.behind)

    def _hear(self, keeper: SupervisorConnection, message: Json) -> None:
        if "data" in message:
            self._output.write(message["rank"], message["stderr"], message["data"])
        elif "exit_code" in message:
            self._keepers[keeper].remove(message["rank"])
            self._on_exit(**message)
        elif "taken" in message:
            self._eating.discard(keeper)
            self._want_input()
        elif "done" in message:
            keeper.caller.close()
        elif "error" in message:
            self._output.say(f"error: {message['error']}")

    def _on_exit(self, rank: int, exit_code: int, signal: int | None, complaint: str) -> None:
        if complaint:
            self._output.write(rank, True, f"slurmstepd: error: {complaint}\n".encode())
        self._output.finish(rank)
        if exit_code:
            how = _describe(signal) if signal else f"Exited with exit code {exit_code}"
            self._output.say(f"error: {self._nodes[rank]}: task {rank}: {how}")
        if self.wait and not self._statuses:
            self._reactor.after(self.wait, self._give_up_waiting)
        if not self._aborted:  # the task that failed first has the status worth knowing
            self._statuses.append((exit_code, signal))
        if exit_code and self.kill_on_bad_exit and not self._aborted and any(self._keepers.values()):
            self._aborted = True
            self._output.say(f"Terminating StepId={self._step}")
            self._stop()

    def _give_up_waiting(self) -> None:
        if any(self._keepers.values()):
            self._output.say(f"First task exited {self.wait}s ago")
            self._output.say(f"Terminating StepId={self._step}")
            self.signal(signal.SIGKILL)

    def _on_lost(self, keeper: SupervisorConnection) -> None:
        ranks = self._keepers.pop(keeper)
        for rank in self._nodes:
            if not any(rank in others for others in self._keepers.values()):
                self._output.finish(rank)
        if ranks:
            self._output.say(
                f"error: {self._nodes[min(ranks)]}: lost touch with its tasks, so StepId={self._step} ends"
            )
            self._statuses.append(_KILLED)
            self._stop()
        self._hungry.discard(keeper)
        self._eating.discard(keeper)
        self._want_input()

    def _want_input(self) -> None:
        self._reactor.on_readable(0, self._feed if self._hungry and not self._eating else None)

    def _feed(self) -> None:
        data = read_input()
        self._eating = set(self._hungry)
        for keeper in self._hungry:
            keeper.send({"op": "input"}, data)
        if not data:
            self._hungry = set()
        self._want_input()


def _describe(number: int) -> str:
    return signal.strsignal(number) or f"Signal {number}"
