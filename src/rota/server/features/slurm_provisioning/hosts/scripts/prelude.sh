# What every script here starts with. Its variables follow, from ../shells.py, and among them the cluster's identity.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
umask 022
cd /
stamps=/var/lib/rota-cluster
keys=/etc/ssh/rota-keys
made_here='Rota user' # the comment on the accounts that Rota makes

fail() { echo "$*" >&2; exit 1; }
is_marked() { [ "$(cat /etc/rota-cluster 2>/dev/null)" = "$identity" ]; }
require_mark() { is_marked || fail "it is no longer set up for this cluster. Run \`rota cluster add-node\` for it"; }
has_systemd() { [ -d /run/systemd/system ]; }
has_role() { [[ " ${roles[*]} " == *" $1 "* ]]; }

is_made_here() { [ "$(getent passwd "$1" | cut -d: -f5)" = "$made_here" ]; }
is_in() { [[ ,$(getent group "$2" | cut -d: -f4), == *,"$1",* ]]; }
join() { is_in "$1" "$2" || gpasswd --add "$1" "$2" >/dev/null; }
leave() { ! is_in "$1" "$2" || gpasswd --delete "$1" "$2" >/dev/null; }

# The users' group is what keeps people off the compute nodes. Whoever this runs through must never be shut out.
make_user() {
    leave "$1" rota-admins
    if [ "$1" = "${SUDO_USER:-}" ]; then leave "$1" rota-users; else join "$1" rota-users; fi
}

# What is written on a bare mount point is hidden when the mount comes back. Looking in it wakes an automounter.
require_mounted() {
    ls "$shared" &>/dev/null || true
    [ -z "$mount" ] || mountpoint --quiet "$mount" || fail "$mount is not mounted there, and has the home folders"
}

# Shows a command's output only if it fails. Through a file, since a daemon would keep a pipe open.
quietly() {
    local log status=0
    log=$(mktemp)
    "$@" >"$log" 2>&1 || status=$?
    [ $status = 0 ] || tail -n 20 "$log" >&2
    rm "$log"
    return $status
}

apt_get() { quietly apt-get --yes -o DPkg::Lock::Timeout=600 -o Dpkg::Options::=--force-confold "$@"; }

# put PATH MODE [OWNER] replaces a file with the input, all at once.
put() {
    install -D --mode "$2" --owner "${3:-root}" /dev/stdin "$1.rota-new"
    mv "$1.rota-new" "$1"
}

# patiently COMMAND... tries for a minute.
patiently() {
    local deadline=$((SECONDS + 60))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || return 1
        sleep 0.2
    done
}

# Without systemd, Debian's own scripts take ten seconds to stop a daemon, and always say that slurmctld runs.
is_running() {
    if has_systemd; then
        systemctl --quiet is-active "$1"
    else
        start-stop-daemon --status --exec "/usr/sbin/${1/munge/munged}"
    fi
}

stop() {
    is_running "$1" 2>/dev/null || return 0
    if has_systemd; then
        systemctl stop "$1"
    else
        start-stop-daemon --quiet --stop --oknodo --retry 60 --exec "/usr/sbin/${1/munge/munged}"
    fi
}

# Has systemd and logind read their settings again. No service or session is stopped.
reload_systemd() {
    has_systemd || return 0
    systemctl daemon-reload
    ! systemctl --quiet is-active systemd-logind || systemctl kill --signal=HUP --kill-who=main systemd-logind
}

# own_lines (first | last) FILE LINE... makes these Rota's only lines in a file that is not Rota's.
own_lines() {
    local where=$1 file=$2 draft=$2.rota-new line
    shift 2
    {
        [ "$where" = first ] || sed '/ # rota-cluster$/d; $a\' "$file"
        for line; do echo "$line # rota-cluster"; done
        [ "$where" = last ] || sed '/ # rota-cluster$/d' "$file"
    } >"$draft"
    chmod --reference="$file" "$draft"
    mv "$draft" "$file" 2>/dev/null || { cat "$draft" >"$file"; rm "$draft"; } # in a container it is a mount
}
