"""Reads sbatch's errors: whether to submit the job again, and if not, what to change."""

import re

from rota.engines.protocol import Unreachable
from rota.engines.remote.connection import Ran, last_words

# After some of these the job is in the queue all the same.
_TRANSIENT = re.compile(
    r"(?:socket|connection|sbatch|scontrol) timed out|unable to contact slurm controller|zero bytes were transmitted|"
    r"temporarily (?:unavailable|unable|disabled)|transport endpoint is not connected|connection (?:refused|reset)|"
    r"in standby mode|unexpected message received|communication (?:connection|shutdown) failure|i/o error writing|"
    r"message (?:send|receive) failure|unexpected missing socket|connection (?:forced closed|rejected by handler)|"
    r"rate limit exceeded|job queue full|maxjobcount limit reached",
    re.IGNORECASE,
)
_LIMIT = re.compile(r"\b(?:QOS|Assoc)(?:Max|Grp)SubmitJob")
_NO_OPEN_NODE = re.compile(
    r"required node not available|nodes required for job are down|requested nodes are busy", re.I
)
_HINTS = {
    "invalid partition name": "`sinfo` there lists the partitions. Name one with partition=NAME or --partition.",
    "invalid account": "`sshare -U` there lists your accounts. Name one on an #SBATCH --account line.",
    "invalid qos": "`sacctmgr show qos` there lists them. Name one with qos=NAME or --qos.",
    "not permitted to use this partition": "Name another with partition=NAME or --partition, or ask the site.",
}


class AtLimit(Unreachable):
    """The site takes no more such jobs until some have ended."""


def is_at_limit(ran: Ran) -> bool:
    return bool(_LIMIT.search(ran.stderr))


def lacks_open_nodes(ran: Ran) -> bool:
    """Return whether `sbatch --test-only` failed only because the nodes are down or drained."""
    return bool(_NO_OPEN_NODE.search(ran.stderr))


def may_pass(ran: Ran) -> bool:
    """Return whether the command failed for a transient cause, so that it is worth another try."""
    return ran.status < 0 or bool(_TRANSIENT.search(ran.stderr))


def _hint_for(ran: Ran) -> str | None:
    return next((hint for words, hint in _HINTS.items() if words in ran.stderr.lower()), None)


def refusal(ran: Ran) -> str:
    """Return the message for a job that sbatch refused, with a hint if there is one."""
    words = last_words(re.sub(r"(?m)^sbatch: (?:error: )?|^Try .*", "", ran.stderr), 4)
    words = words or f"sbatch exited with status {ran.status} and gave no job id"
    return f"Slurm refused it: {words}. {_hint_for(ran) or ''}".strip()
