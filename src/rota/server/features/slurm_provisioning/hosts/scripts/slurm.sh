# Takes name, roles, munge_key, addresses, gpus_in_use, and the text of each file that configuration.py writes.
# Jobs go on through a restart.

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

# Keeps this node drained for as long as another pool's runs have its GPUs.
wait_for_gpus() {
    local node reason="runs of another pool still have its GPUs"
    node=$(hostname -s)
    if [ -n "$gpus_in_use" ]; then
        patiently scontrol update "NodeName=$node" State=DRAIN "Reason=$reason" || fail "it cannot reach the scheduler"
    elif [[ $(sinfo --noheader --nodes="$node" --format=%E 2>/dev/null) == "$reason"* ]]; then
        scontrol update "NodeName=$node" State=RESUME
    fi
}

write_units() {
    local daemon wanted=$daemon_unit$slurmd_unit$logind${roles[*]}
    [ "$wanted" != "$(cat $stamps/slurm-units 2>/dev/null)" ] || return 0
    for daemon in munge slurmctld slurmdbd; do
        echo "$daemon_unit" | put /etc/systemd/system/$daemon.service.d/rota.conf 644
    done
    echo "$slurmd_unit" | put /etc/systemd/system/slurmd.service.d/rota.conf 644
    if has_role compute; then echo "$logind" | put /etc/systemd/logind.conf.d/rota-cluster.conf 644; fi
    reload_systemd
    echo "$wanted" | put $stamps/slurm-units 600
}

require_mark
# Slurm's commands read the file before they do anything else.
echo "$slurm_conf" | put $stamps/slurm.conf 600
complaint=$(SLURM_CONF=$stamps/slurm.conf scontrol show hostnames x 2>&1) ||
    fail "Slurm refuses its settings: $(head -n 1 <<<"$complaint")"

own_lines first /etc/hosts "${addresses[@]}" # before Debian's line that gives the host's own name a loopback address
base64 --decode <<<"$munge_key" | put /etc/munge/munge.key 400 munge
echo "$cgroup_conf" | put /etc/slurm/cgroup.conf 644
echo "$gres_conf" | put /etc/slurm/gres.conf 644
echo "$job_container_conf" | put /etc/slurm/job_container.conf 644
echo "$slurm_conf" | put /etc/slurm/slurm.conf 644
read_by_slurm=(/etc/munge/munge.key /etc/slurm/{slurm,gres,cgroup}.conf)
write_units
keep_running munge /etc/munge/munge.key

if has_role scheduler; then
    echo "$slurmdbd_conf" | put /etc/slurm/slurmdbd.conf 600 slurm
    mariadb --execute 'select 1' >/dev/null 2>&1 || quietly service mariadb start
    # slurmdbd would make the database itself, and then die with error 5027 under libmariadb3 11.8.9.
    mariadb --execute 'create database if not exists rota_slurm;
        create user if not exists slurm@localhost identified via unix_socket;
        grant all on rota_slurm.* to slurm@localhost'
    keep_running slurmdbd /etc/munge/munge.key /etc/slurm/slurmdbd.conf
    await slurmdbd sacctmgr list cluster
    [ -n "$(sacctmgr --noheader list cluster "$name")" ] || quietly sacctmgr --immediate add cluster "$name"
    keep_running slurmctld "${read_by_slurm[@]}"
    await slurmctld controller_answers
fi
if has_role compute && grep -q "^NodeName=$(hostname -s) " /etc/slurm/slurm.conf; then
    wait_for_gpus
    keep_running slurmd "${read_by_slurm[@]}"
    await slurmd scontrol show slurmd
fi
patiently controller_answers || fail "it cannot reach the scheduler. Ports 6817 to 6819 must be open, and the clocks agree"
