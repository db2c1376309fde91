# Takes jobs, which died with their nodes. Each is requeued, or cancelled if Slurm may not requeue it.
squeue --all --array --noheader --states=running --format='%A %i' |
    awk -v jobs=" ${jobs[*]} " 'index(jobs, " " $1 " ") { print $2 }' |
    while read -r job; do scontrol requeue "$job" 2>/dev/null || scancel --quiet "$job"; done
