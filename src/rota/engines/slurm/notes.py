"""What an attempt's owner is told of how it stands with Slurm."""

from rota.engines.slurm.cluster import Listing
from rota.supervisor.spool import Status

_LASTING = ("PartitionTime", "PartitionNode", "PartitionConfig", "BadConstraints")  # how such reasons begin
_ADVICE = " That will not pass by itself: see `sinfo` there, and ask for less or elsewhere."


def note_on(job: int | None, listing: Listing | None, status: Status, trouble: str) -> str:
    if trouble:
        return f"{'Slurm cannot be asked about it' if job else 'Slurm does not have it yet'}: {trouble}."
    if not job:
        return "It is being handed to Slurm."
    if listing and listing.state == "PENDING" and listing.reason not in ("", "None") and not status.pid:
        lasts = listing.reason.startswith(_LASTING) or "PerJob" in listing.reason
        return f"Slurm's reason for its job {job} is {listing.reason}.{_ADVICE if lasts else ''}"
    if listing and listing.state == "SUSPENDED":
        return f"Slurm has suspended its job {job}."
    return f"It is Slurm's job {job}. {status.sending or status.note}".strip()
