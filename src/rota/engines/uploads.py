"""Where uploaded folders lie on the server's disk, and how a job's outputs get back to its submitter.

parcels/OWNER/DIGEST   a submit folder as its client packed it
outputs/RUN/address    where the run's outputs go
outputs/RUN/archive    the latest of them, unless they have gone there
shipped/RUN/           the folder of a shipped job that runs on this machine
"""

import asyncio
import errno
import json
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rota.model.people import Account
from rota.model.runs import AttemptId, Cause, Outcome
from rota.node.folders import remove_tree

_DELIVERY_DEADLINE = 3600


class UploadStore:
    def __init__(self, home: Path) -> None:
        self.archives, self.outputs, self.shipped = home / "parcels", home / "outputs", home / "shipped"

    def archive(self, owner: int, digest: str) -> Path:
        return self.archives / str(owner) / digest

    def kept(self, run: int) -> Path:
        """Return the path of the archive of a run's outputs, which waits there to be fetched."""
        return self.outputs / str(run) / "archive"

    def address(self, run: int) -> Path:
        """Return the path of the file that says where a run's outputs go."""
        return self.outputs / str(run) / "address"

    def make_parent_folder(self, attempt: AttemptId, account: Account) -> None:
        """Make the parent of the folder of a job on this machine. Only the job's owner can enter it."""
        parent = self.folder(attempt.run).parent
        self.shipped.mkdir(exist_ok=True)
        self.shipped.chmod(0o711)
        if attempt.number == 1:  # an earlier database may have had the same ids
            remove_tree(parent)
        parent.mkdir(0o700, exist_ok=True)
        if os.geteuid() == 0:
            os.chown(parent, account.uid, account.gid)

    def folder(self, run: int) -> Path:
        return self.shipped / str(run) / "folder"

    def expect(self, attempt: AttemptId, account: Account, folder: str) -> None:
        """Note where the attempt's outputs go, for whichever server sees it end.

        With no folder, they wait to be fetched.
        """
        if attempt.number == 1:  # an earlier database may have had the same ids
            self.kept(attempt.run).unlink(missing_ok=True)
        identity = [account.uid, account.gid, *account.groups] if os.geteuid() == 0 else []
        self.address(attempt.run).parent.mkdir(parents=True, exist_ok=True)
        self.address(attempt.run).write_text(json.dumps([folder, identity]))


async def deliver(home: Path, attempt: AttemptId, archive: Path, outcome: Outcome, where: str) -> Outcome:
    """Send a shipped run's outputs to its submitter, and return the outcome with a remark on how that went.

    It is safe to repeat, and does nothing for a run that was not shipped. `archive` is on the server's disk, stays the
    caller's, and need not exist. `where` names the job's folder on the pool, for an owner who must go and get the
    files.
    """
    store = UploadStore(home)
    if outcome.cause is Cause.LAUNCH_FAILED or not store.address(attempt.run).exists():
        return outcome
    if not await asyncio.to_thread(archive.exists):
        return undelivered(outcome, f"No outputs came back. Whatever it wrote is in {where}.")
    try:
        return replace(outcome, remark=await _deliver(store, attempt.run, archive), outputs_safe=True)
    except (OSError, ValueError) as error:
        return left_behind(outcome, error, where)


def left_behind(outcome: Outcome, error: Exception, where: str) -> Outcome:
    """Return the outcome with a remark that this error left the outputs at `where`."""
    cause = getattr(error, "strerror", None) or error
    return undelivered(outcome, f"Its outputs could not be brought back: {cause}. They are in {where}.")


def undelivered(outcome: Outcome, remark: str) -> Outcome:
    """Return the outcome with a remark on outputs that did not arrive. A job that exited with 0 fails for it."""
    succeeded = outcome.cause is Cause.EXITED and not outcome.exit_code
    return replace(outcome, remark=remark, unsent=outcome.unsent or (remark if succeeded else ""))


async def _deliver(store: UploadStore, run: int, archive: Path) -> str:
    folder, identity = json.loads(store.address(run).read_text())
    await asyncio.to_thread(link_or_copy, archive, store.kept(run))
    if not folder:
        return f"`rota fetch {run}` brings its outputs."
    done, remark = await _unpack(store.kept(run), folder, run, *identity)
    if not done:
        return f"Its outputs could not all be put in its folder: {remark} `rota fetch {run}` brings them."
    store.kept(run).unlink()
    return remark


async def _unpack(archive: Path, *arguments: object) -> tuple[bool, str]:
    command = [sys.executable, "-P", "-X", "utf8", "-m", "rota.archive", *map(str, arguments)]
    with archive.open("rb") as file:
        process = await asyncio.create_subprocess_exec(*command, stdin=file, stdout=asyncio.subprocess.PIPE)
    try:
        output, _ = await asyncio.wait_for(process.communicate(), _DELIVERY_DEADLINE)
    except TimeoutError:
        return False, "It took more than an hour."
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    return process.returncode == 0, output.decode(errors="replace").strip()


def link_or_copy(source: Path, target: Path) -> None:
    draft = target.with_suffix(".part")
    draft.unlink(missing_ok=True)
    try:
        os.link(source, draft)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP):
            raise
        shutil.copyfile(source, draft)
    draft.replace(target)
    draft.unlink(missing_ok=True)  # a rename leaves both names of one file
