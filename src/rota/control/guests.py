"""The commands that Rota itself runs in an instance. Each finds its program there, since images differ."""

import inspect
from functools import cache

# Not a login shell, whose profile would undo the PATH of the image or the submitter.
_SHELL = 'for SHELL in "$SHELL" /bin/bash /bin/sh; do [ -x "$SHELL" ] && break; done; export SHELL; exec "$SHELL" "$@"'

_SFTP = """\
for server in /usr/lib/openssh/sftp-server /usr/libexec/openssh/sftp-server /usr/lib/ssh/sftp-server; do
    [ -x $server ] && exec $server
done
command -v python3 >/dev/null && exec python3 -ISc "$1"
echo "rota: sftp and scp need Python 3 or OpenSSH's sftp-server, and this image has neither." >&2
exit 127
"""

# It is kept as a file, since it starts kernels too.
_NOTEBOOK = """\
command -v python3 >/dev/null || { echo "Jupyter needs python3, which is not on the PATH there." >&2; exit 127; }
[ ! -d "$1" ] || cd "$1"
folder=$HOME/.rota/jupyter
(umask 077; mkdir -p "$folder") && draft=$(mktemp "$folder/.XXXXXX") && cat >"$draft" &&
    mv "$draft" "$folder/rota_notebook.py" && exec python3 "$folder/rota_notebook.py"
"""


def shell(line: str | None = None) -> list[str]:
    """The owner's shell, to run `line` or else to read its input."""
    return ["/bin/sh", "-c", _SHELL, "sh", *([] if line is None else ["-c", line])]


@cache
def sftp_server() -> list[str]:
    from rota.supervisor.guests import sftp

    return ["/bin/sh", "-c", _SFTP, "sh", inspect.getsource(sftp)]


@cache
def notebook_starter(folder: str) -> tuple[list[str], bytes]:
    """With its input. JupyterLab shows `folder`, if that is there."""
    from rota.supervisor.guests import notebook

    return ["/bin/sh", "-c", _NOTEBOOK, "sh", folder], inspect.getsource(notebook).encode()
