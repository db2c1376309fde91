"""Lists, reads, adds and removes artifacts: the files that runs have left in their outputs folders."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from rota.model.errors import NotFound, Refused, quoted
from rota.model.people import Account, Principal
from rota.model.requests import RunRef
from rota.model.runs import Run
from rota.model.storage.workspaces import Artifact, artifact_parts
from rota.server.core.audit import Audit
from rota.server.core.permissions import require_owner
from rota.server.people.accounts import account_for_files
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools, asking
from rota.server.runs.arrays import Arrays


class Artifacts:
    def __init__(self, arrays: Arrays, directory: Directory, pools: Pools, audit: Audit) -> None:
        self._arrays, self._directory, self._pools, self._audit = arrays, directory, pools, audit

    async def pages(self, principal: Principal, ref: RunRef, path: str = "") -> AsyncGenerator[list[Artifact], None]:
        """List a run's outputs, or one file or folder of them, with what cannot be fetched. Each page is sorted.

        The first page is read before this returns, so that a refusal comes before any byte.
        """
        run, account = await self._own(principal, ref)
        pool, parts = run.grant.pool, artifact_parts(path) if path else []
        found = self._pools.keeping_logs_of(pool).storage.artifact_pages(run.id, account, parts)
        with asking(pool):
            first = await anext(found, None) if run.attempts else None

        async def whole() -> AsyncGenerator[list[Artifact], None]:
            async with aclosing(found):
                page = first
                while page:
                    yield sorted(page, key=lambda artifact: artifact.name)
                    with asking(pool):
                        page = await anext(found, None)

        return whole()

    async def first_page(self, principal: Principal, ref: RunRef) -> list[Artifact]:
        async with aclosing(await self.pages(principal, ref)) as pages:
            return await anext(pages, [])

    async def read(self, principal: Principal, ref: RunRef, name: str) -> AsyncGenerator[bytes, None]:
        """Return an artifact's content in pieces.

        The first piece is read before this returns, so that a refusal comes before any byte.
        """
        run, account = await self._own(principal, ref)
        pieces = self._pools.keeping_logs_of(run.grant.pool).storage.read_artifact(run.id, account, name)
        try:
            with asking(run.grant.pool):
                first = await anext(pieces, b"")
        except OSError:
            raise NotFound(
                f"Run {run.label} has no artifact {quoted(name)}. `rota artifacts {run.label}` lists them."
            ) from None

        async def whole() -> AsyncGenerator[bytes, None]:
            async with aclosing(pieces):
                yield first
                async for piece in pieces:
                    yield piece

        return whole()

    async def add(
        self, principal: Principal, ref: RunRef, name: str, size: int, chunks: AsyncIterator[bytes], replace: bool
    ) -> None:
        """Write a file in a run's outputs. One that has the name already stays, unless `replace` is set."""
        artifact_parts(name)
        run, account = await self._own(principal, ref, "add to")
        self.require_writable(run)
        async with aclosing(await self.pages(principal, ref, name)) as pages:
            there: list[Artifact] = await anext(pages, [])
        if there and there[0].name != name:
            raise Refused(f"{quoted(name)} is a folder in the outputs of run {run.label}.")
        if there and not replace:
            raise Refused(f"Run {run.label} has {quoted(name)} already. Add --replace to write over it.")
        try:
            with asking(run.grant.pool):
                await self._pools[run.grant.pool].engine.storage.write_artifact(run.id, account, name, size, chunks)
        except OSError as error:
            raise Refused(f"{quoted(name)} cannot be written: {error.strerror}.") from None
        self._audit.note_on_run(principal, "artifacts add", run, {"name": quoted(name)})

    def require_writable(self, run: Run) -> None:
        """Refuse a run whose outputs have no place yet, or have none any more."""
        if not run.attempts:
            raise Refused(f"Run {run.label} has never started, so it has no outputs folder.")
        if run.grant.pool not in self._pools:
            raise Refused(f"Pool {run.grant.pool} has been removed, so nothing can be added to its runs' outputs.")
        if not self._directory.people[run.owner].active:
            raise Refused(f"{run.user} is no longer a user, so nothing can be added to their outputs.")

    async def remove(self, principal: Principal, ref: RunRef) -> str:
        """Remove an ended run's artifacts. Return a sentence on any part that stays."""
        _, account = await self._own(principal, ref, "clear")
        run = self._arrays.find(ref)  # it may have been requeued meanwhile
        if not run.state.ended:
            raise Refused(f"Run {run.label} has not ended, and may need its outputs. Wait, or end it first.")
        if not run.attempts:
            return ""
        self._audit.note(principal, "artifacts remove", run.label)
        with asking(run.grant.pool):
            remark = await self._pools.keeping_logs_of(pool := run.grant.pool).storage.remove_artifacts(run.id, account)
        await self._audit.saved()
        return remark if pool in self._pools else f"Pool {pool} has been removed, so what is on its own disks stays."

    async def _own(self, principal: Principal, ref: RunRef, verb: str = "read") -> tuple[Run, Account]:
        require_owner(principal, self._arrays.find(RunRef(ref.id)), verb)
        run = self._arrays.find(ref)
        if run.request.array:
            first = f"{run.id}_{run.request.array.indices.first}"
            raise Refused(f"Run {run.id} is an array, and each task has its own outputs. Name one, as in {first}.")
        if not (account := await account_for_files(self._directory.people[run.owner])):
            raise Refused(f"The Unix account of {run.user}, whose files they are, cannot be found.")
        return run, account
