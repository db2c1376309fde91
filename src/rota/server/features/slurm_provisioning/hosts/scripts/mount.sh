# Takes shared, source. The short caches let one node see soon what another has written.
options=hard,nosuid,nodev,lookupcache=positive,actimeo=3

require_mark
mkdir -p "$shared"
if ! mountpoint --quiet "$shared"; then
    [ -z "$(ls -A "$shared")" ] || fail "it has files in $shared, which NFS would hide"
    quietly mount -t nfs4 -o $options "$source" "$shared"
fi
# With bg it keeps trying at boot, since after a power cut the scheduler may come up last.
own_lines last /etc/fstab "$source $shared nfs4 $options,bg,nofail,_netdev 0 0"
