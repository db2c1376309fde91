# Takes the compute role from a host that has others.
is_marked || exit 0
stop slurmd
apt_get purge slurmd
rm -f $stamps/slurmd
