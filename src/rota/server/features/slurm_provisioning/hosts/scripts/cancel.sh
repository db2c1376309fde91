# Takes jobs. An array's last task has the number of the array, which to scancel means every task. So each is named.
squeue --all --array --noheader --format='%A %i' |
    awk -v jobs=" ${jobs[*]} " 'index(jobs, " " $1 " ") { print $2 }' |
    xargs --no-run-if-empty scancel --quiet
