"""Serves sftp from a fork of the supervisor, as the owner and among the work's mounts. So an image needs nothing."""

from __future__ import annotations

import os
from typing import Sequence

from rota.supervisor import descriptors
from rota.supervisor.guests import sftp
from rota.supervisor.spawn import Child, Confinement, confine, fork
from rota.supervisor.spool import Spec


def serve(spec: Spec, confinement: Confinement, stdio: Sequence[int]) -> Child:
    complaints, complain = os.pipe()

    def child() -> None:
        try:
            confine(spec, confinement, stdio)
            os.chdir(spec.folder)
        except OSError as error:
            os.write(complain, os.fsencode(f"Its files cannot be reached: {error}"[:500]))
            return
        descriptors.close_all_but()  # none may stay within the owner's reach
        sftp.main()
        os._exit(0)

    pid = fork(child)
    os.close(complain)
    return Child(pid, complaints)
