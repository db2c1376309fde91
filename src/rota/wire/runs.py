"""Replies about runs: a run with its attempts and steps, submissions and listings."""

from rota.model.requests import Kind
from rota.model.runs import Cause
from rota.model.states import Awaited, State
from rota.wire.common import Timestamp, TypedDict


class StepView(TypedDict):
    id: int
    name: str
    tasks: int
    cpus: int
    started_at: Timestamp
    ended_at: Timestamp | None
    exit_code: int | None
    signal: int | None
    out_of_memory: bool
    peak_memory: int | None


class AttemptView(TypedDict):
    number: int
    nodes: list[str]
    started_at: Timestamp | None
    ended_at: Timestamp | None
    run_seconds: float | None  # without any time for which it was stopped and kept its instance
    state: State | None  # how it ended; pending if it was stopped to make way for another
    cause: Cause | None
    exit_code: int | None
    signal: int | None
    reason: str | None
    held_up_seconds: float  # for which a full disk kept its output waiting; they are not charged
    cpu_seconds: float | None
    peak_memory: int | None
    cpu_ids: list[int]  # the node's CPUs that it held; empty if its engine does not report them
    steps: list[StepView]


class TasksView(TypedDict):
    count: int | None
    per_node: int | None
    cpus: int | None
    gpus: int | None


class SlurmView(TypedDict):
    """What a job asked for in Slurm's own terms."""

    gpus_in_all: int | None
    cpus_per_gpu: int | None
    least_cpus: int | None
    memory_per_cpu: int | None
    memory_per_gpu: int | None
    exclusive: bool
    mail_to: list[str]  # empty to all but its owner and admins
    mail_on: list[str]


class RedirectsView(TypedDict):
    stdout: str
    stderr: str | None
    stdin: str | None


class UploadView(TypedDict):
    """The folder that was uploaded with a run."""

    folder: str
    host: str | None  # the machine that has the folder; null if that is the server
    kept: bool  # the server has outputs to be fetched
    remark: str  # the part of the run's reason that is about those outputs


class RunView(TypedDict):
    id: int
    name: str
    kind: Kind
    user: str
    team: str | None
    project: str | None
    compute: str | None
    image: str | None
    pool: str
    state: State
    reason: str
    waiting_for: Awaited | None
    waiting_for_limit: str | None
    cancelled_by: str | None
    exit_code: int | None
    restarts: int
    nodes: list[str]
    slots: list[str]
    gpueq: float
    cost: float  # 0 for an array, so that costs can be added up
    tasks_cost: float | None  # of all an array's tasks; given only when the array is asked for by its id
    submitted_at: Timestamp
    started_at: Timestamp | None
    ended_at: Timestamp | None
    run_seconds: float | None  # of a job's latest attempt, or of all a reservation's
    waiting_since: Timestamp | None  # when a pending run last joined the queue
    estimated_start: Timestamp | None
    node_count: int
    gpus: int
    gpu_model: str | None
    cpus: float
    memory: int
    time: int | None  # for a reservation, what was left when it last stopped
    total_time: int | None  # the limit on `run_seconds`
    tasks: TasksView
    slurm: SlurmView | None
    after: str | None  # the dependencies that are not yet met
    begin: Timestamp | None
    held: bool
    foreground: bool
    requeue: bool
    comment: str | None
    qos: str | None
    account: str | None  # as a Slurm script named it: a team's alias, or only a label
    only_nodes: list[str]
    avoid_nodes: list[str]
    preemptible: bool
    publish: list[int]  # its ports that are open to everyone
    array: str | None
    array_left: str | None  # the indices of the tasks that are not yet runs of their own
    array_at_once: int | None
    array_id: int | None
    array_index: int | None
    script: str | None
    command: list[str] | None
    folder: str | None
    shipment: UploadView | None
    redirects: RedirectsView | None
    gpu_utilization: float | None  # percent, over its latest attempt; null where its GPUs gave no reading
    gpu_peak_memory: int | None
    idle_since: Timestamp | None
    kept_until: Timestamp | None  # it is not stopped for idleness before this
    attempts: list[AttemptView]


class SubmittedView(TypedDict):
    run: RunView
    notes: list[str]
    warnings: list[str]  # about options that are ignored or missing


class BatchRunView(RunView):
    warnings: list[str]


class DryRunView(TypedDict):
    id: int  # the id that the run would have had
    pool: str
    nodes: int
    cpus: float
    reason: str
    estimated_start: Timestamp | None
    warnings: list[str]


class RefusalView(TypedDict):
    """Why one run of a batch was not cancelled."""

    run: str
    error: str
    message: str


class RunListView(TypedDict):
    runs: list[RunView]
    left_out: int  # how many pending runs are not listed


class PendingGroupView(TypedDict):
    """A run, and later ones that wait for the same thing, with the same user, pool, account, qos, size and time."""

    run: RunView
    ids: list[int]  # of the later runs
    names: list[str]
