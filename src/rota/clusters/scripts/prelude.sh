# What every script here starts with. Its variables follow, from ../works.py, and among them the cluster's identity.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
umask 022
cd /
stamps=/var/lib/rota-cluster

fail() { echo "$*" >&2; exit 1; }
is_marked() { [ "$(cat /etc/rota-cluster 2>/dev/null)" = "$identity" ]; }
require_mark() { is_marked || fail "it is no longer set up for this cluster. Run \`rota cluster add-node\` for it"; }
has_role() { [[ " ${roles[*]} " == *" $1 "* ]]; }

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
    if [ -d /run/systemd/system ]; then
        systemctl --quiet is-active "$1"
    else
        start-stop-daemon --status --exec "/usr/sbin/${1/munge/munged}"
    fi
}

stop() {
    is_running "$1" 2>/dev/null || return 0
    if [ -d /run/systemd/system ]; then
        systemctl stop "$1"
    else
        start-stop-daemon --quiet --stop --oknodo --retry 60 --exec "/usr/sbin/${1/munge/munged}"
    fi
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
