"""The watchdog: a shell script by which a machine halts itself once its server is gone.

It runs as root from each boot. The server writes a number of seconds in the lease, again and again. The machine halts
when that many have passed since the last write, or when the pool's `backstop` time has passed since both that write and
the end of its work.
"""

from base64 import b64encode

from rota.engines.cloud.settings import Settings
from rota.node.channel import encode
from rota.node.pods import SPOOL
from rota.node.remote.cloud import DONE, HALTED, LEASE
from rota.node.remote.supervisor import FENCE, INBOX

LAUNCH_TIMEOUT = 1200  # a new machine waits at least this long to hear from its server
LOCK = "/run/rota-backstop.lock"  # held while it runs

_SCRIPT = "/run/rota-backstop"
_PACK_TIMEOUT = 600
_FENCE = encode(FENCE | {"why": "Its machine lost touch with the server, and halted itself."}).decode().strip()


def boot_command(settings: Settings) -> str:
    """Return the command that starts the watchdog. It is one line with no quote in it, and may be run again."""
    script = b64encode(_script(settings).encode()).decode()
    start = f"flock -n {LOCK} sh {_SCRIPT}"
    return (
        f"echo {script} | base64 -d >{_SCRIPT}.new; mv {_SCRIPT}.new {_SCRIPT}; "
        f"systemd-run --no-block -p DefaultDependencies=no {start} 2>/dev/null || "
        f"setsid -f {start} </dev/null >/dev/null 2>&1"
    )


def _script(settings: Settings) -> str:
    patience = settings.backstop
    return f"""\
PATH=$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/sbin
written() {{ stat -c %Y "$1" 2>/dev/null || echo 0; }}
booted=$(($(date +%s) - 1))
while sleep {min(patience / 10, 20):g}; do
    heard=$(written {LEASE}) ended=$(written {DONE})
    left=$(($(cat {LEASE} 2>/dev/null | tr -cd 0-9 | cut -c-9 | sed s/^0*//) + 0))
    if [ "$heard" -lt "$booted" ]; then
        due=$((booted + {max(patience, LAUNCH_TIMEOUT)}))
    elif [ "$ended" -gt 0 ]; then
        due=$(((ended > heard ? ended : heard) + (left < {patience} ? left : {patience})))
    else
        due=$((heard + left))
    fi
    [ "$(date +%s)" -lt "$due" ] || break
done
if [ -d {SPOOL}/{INBOX} ]; then
    echo '{_FENCE}' | install -m 644 /dev/stdin {SPOOL}/{INBOX}/.halt && mv {SPOOL}/{INBOX}/.halt {SPOOL}/{INBOX}/halt
    for _ in $(seq {_PACK_TIMEOUT}); do [ -e {DONE} ] || sleep 1; done
fi
[ -e {HALTED} ] || install -m 644 /dev/null {HALTED}
sync
while :; do
{settings.provider.halt}
sleep 60
done
"""
