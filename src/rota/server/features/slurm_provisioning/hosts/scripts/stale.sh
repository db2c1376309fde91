# Has slurm.sh restart the daemons.
rm -f $stamps/slurm*
