# Every job of a campaign. It is a witness: what it adds to the diary owes nothing to the server's records.

say() {
    read -r uptime _ </proc/uptime
    echo "$1 $ROTA_RUN_ID $turn $uptime ${2:--}" >>diary
}

# The kernel frees a lock only when every process that inherited it is gone.
hold() {
    eval "exec $descriptor>>locks/$1"
    flock -n $descriptor || say clash "$1"
    descriptor=$((descriptor + 1))
}

turn=$((ROTA_RESTARTS + 1)) descriptor=3
umask 0
say start "$(id -u)"
if [ "$POOL" = local ]; then
    for name in "run-$ROTA_RUN_ID" $(echo "$ROTA_SLOTS" | tr , ' '); do hold "$name"; done
    # It must find no other run's shared memory, and none of the variables that only Slurm's jobs have.
    [ -z "$(ls -A /dev/shm)" ] || say odd shared-memory
    [ -z "$SLURM_JOB_ID$MASTER_ADDR" ] || say odd variables
    : >"/dev/shm/$ROTA_RUN_ID"
fi
if [ -n "$STRAGGLER" ]; then
    (trap '' TERM; setsid sleep 3600 &)
fi
if [ -n "$BUCKET" ]; then
    seq "$ROTA_RUN_ID" 30000 | dd of="$BUCKET/$ROTA_RUN_ID.$turn" status=none || exit 75
    say saved
fi
if [ -n "$VOLUME_LINES" ]; then
    (echo "$ROTA_RUN_ID.$turn"; seq "$VOLUME_LINES") >"/volume/$ROTA_RUN_ID.$turn" || exit 76
fi
sleep "$LASTS"
echo "output of $ROTA_RUN_ID.$turn"
say end
exit "$STATUS"
