# Takes name, roles, munge_key, addresses, and the text of each file in /etc/slurm. Jobs go on through a restart.

# keep_running SERVICE FILE... restarts it unless it runs, and was started with these files as they are now.
keep_running() {
    local service=$1 digest
    shift
    digest=$(cat "$@" | sha256sum)
    if [ "$digest" != "$(cat "$stamps/$service" 2>/dev/null)" ] || ! is_running "$service"; then
        stop "$service"
        quietly service "$service" start
        echo "$digest" | put "$stamps/$service" 600
    fi
}

# await DAEMON COMMAND... waits until the command works, or gives up in the daemon's own words.
await() {
    local daemon=$1
    shift
    patiently "$@" || fail "$daemon did not start: $(grep -Eh 'fatal|error' "/var/log/slurm/$daemon.log" | tail -n 2)"
}
controller_answers() { [[ $(scontrol ping) == *" is UP"* ]]; }

require_mark
# Slurm's commands read the file before they do anything else.
echo "$slurm_conf" | put $stamps/slurm.conf 600
complaint=$(SLURM_CONF=$stamps/slurm.conf scontrol show hostnames x 2>&1) ||
    fail "Slurm refuses its settings: $(head -n 1 <<<"$complaint")"

own_lines first /etc/hosts "${addresses[@]}" # before Debian's line that gives the host's own name a loopback address
base64 --decode <<<"$munge_key" | put /etc/munge/munge.key 400 munge
echo "$cgroup_conf" | put /etc/slurm/cgroup.conf 644
echo "$gres_conf" | put /etc/slurm/gres.conf 644
echo "$slurm_conf" | put /etc/slurm/slurm.conf 644
read_by_slurm=(/etc/munge/munge.key /etc/slurm/{slurm,gres,cgroup}.conf)
keep_running munge /etc/munge/munge.key

if has_role scheduler; then
    echo "$slurmdbd_conf" | put /etc/slurm/slurmdbd.conf 600 slurm
    mariadb --execute 'select 1' >/dev/null 2>&1 || quietly service mariadb start
    mariadb --execute 'create user if not exists slurm@localhost identified via unix_socket;
        grant all on rota_slurm.* to slurm@localhost'
    keep_running slurmdbd /etc/munge/munge.key /etc/slurm/slurmdbd.conf
    await slurmdbd sacctmgr list cluster
    [ -n "$(sacctmgr --noheader list cluster "$name")" ] || quietly sacctmgr --immediate add cluster "$name"
    keep_running slurmctld "${read_by_slurm[@]}"
    await slurmctld controller_answers
fi
if has_role compute && grep -q "^NodeName=$(hostname -s) " /etc/slurm/slurm.conf; then
    keep_running slurmd "${read_by_slurm[@]}"
    await slurmd scontrol show slurmd
fi
patiently controller_answers || fail "it cannot reach the scheduler. Ports 6817 to 6819 must be open, and the clocks agree"
