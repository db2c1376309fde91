"""Relays a running step: input and signals go to the tasks, and output and exit statuses come back."""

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
    """srun's side of a running step. `nodes` has the name of each task's node, by rank. `step` is like `1000.0`."""

    def __init__(self, reactor: Reactor, step: str, nodes: dict[int, str], output: Output) -> None:
        self._reactor, self._step, self._nodes, self._output = reactor, step, nodes, output
        self._stepds: dict[SupervisorConnection, set[int]] = {}  # each node's stepd, with its live ranks
        self._want_stdin: set[SupervisorConnection] = set()  # those with a task that reads srun's input
        self._unacknowledged: set[SupervisorConnection] = set()  # those that have not taken the last input
        self._statuses: list[tuple[int, int | None]] = []
        self._interrupted = self._aborted = False
        self.kill_on_bad_exit = False
        self.wait = 0  # seconds that the other tasks may outlast the first; 0 is no limit
        output.queue.on_change = self._apply_backpressure

    def catch_signals(self) -> None:
        """Pass this process's signals on to the tasks. A signal that is ignored, as under nohup, stays ignored."""
        handlers: dict[int, Callback] = {signal.SIGTERM: self._stop, signal.SIGINT: self._interrupt}
        handlers.update({number: partial(self.signal, number) for number in _PASSED_ON})
        for number, handler in handlers.items():
            if signal.getsignal(number) != signal.SIG_IGN:
                self._reactor.on_signal(number, handler)
        self._reactor.on_signal(signal.SIGWINCH, lambda: self._broadcast(op="resize", window=window()))

    def add(self, stepd: SupervisorConnection, tasks: list[Json]) -> None:
        self._stepds[stepd] = {task["rank"] for task in tasks}
        if any(task["fed"] for task in tasks):
            self._want_stdin.add(stepd)
        stepd.caller.on_close = partial(self._on_lost, stepd)
        stepd.listen(partial(self._on_message, stepd))

    def run(self) -> tuple[int, int | None]:
        """Relay until every task has ended, and return the highest exit code with its signal."""
        self._watch_stdin()
        self._reactor.run(until=lambda: not (self._stepds or self._output.queue.behind))
        self._reactor.on_readable(0, None)
        return max(self._statuses, key=lambda status: status[0])

    def signal(self, number: int, everyone: bool = False) -> None:
        """Send a signal to the tasks, and with `everyone`, to the processes that they have started too."""
        self._broadcast(op="signal", number=number, everyone=everyone)

    def time_out(self) -> None:
        self._output.write(0, True, cancelled(f"STEP {self._step}", self._nodes[0], timeout=True))
        self._stop()

    def _stop(self) -> None:
        self._broadcast(op="stop")

    def _interrupt(self) -> None:
        self.signal(signal.SIGKILL if self._interrupted else signal.SIGINT, everyone=True)  # as a terminal does
        self._interrupted = True

    def _broadcast(self, **message: object) -> None:
        for stepd in self._stepds:
            stepd.send(message)

    def _apply_backpressure(self) -> None:
        """Stop reading from the stepds while output is backed up. They then hold it, and the tasks wait."""
        for stepd in self._stepds:
            stepd.caller.listen(not self._output.queue.behind)

    def _on_message(self, stepd: SupervisorConnection, message: Json) -> None:
        if "data" in message:
            self._output.write(message["rank"], message["stderr"], message["data"])
        elif "exit_code" in message:
            self._stepds[stepd].remove(message["rank"])
            self._on_exit(**message)
        elif "taken" in message:
            self._unacknowledged.discard(stepd)
            self._watch_stdin()
        elif "done" in message:
            stepd.caller.close()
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
        if exit_code and self.kill_on_bad_exit and not self._aborted and any(self._stepds.values()):
            self._aborted = True
            self._output.say(f"Terminating StepId={self._step}")
            self._stop()

    def _give_up_waiting(self) -> None:
        if any(self._stepds.values()):
            self._output.say(f"First task exited {self.wait}s ago")
            self._output.say(f"Terminating StepId={self._step}")
            self.signal(signal.SIGKILL)

    def _on_lost(self, stepd: SupervisorConnection) -> None:
        ranks = self._stepds.pop(stepd)
        for rank in self._nodes:
            if not any(rank in others for others in self._stepds.values()):
                self._output.finish(rank)
        if ranks:
            self._output.say(
                f"error: {self._nodes[min(ranks)]}: lost touch with its tasks, so StepId={self._step} ends"
            )
            self._statuses.append(_KILLED)
            self._stop()
        self._want_stdin.discard(stepd)
        self._unacknowledged.discard(stepd)
        self._watch_stdin()

    def _watch_stdin(self) -> None:
        self._reactor.on_readable(0, self._send_stdin if self._want_stdin and not self._unacknowledged else None)

    def _send_stdin(self) -> None:
        data = read_input()
        self._unacknowledged = set(self._want_stdin)
        for stepd in self._want_stdin:
            stepd.send({"op": "input"}, data)
        if not data:
            self._want_stdin = set()
        self._watch_stdin()


def _describe(number: int) -> str:
    return signal.strsignal(number) or f"Signal {number}"
