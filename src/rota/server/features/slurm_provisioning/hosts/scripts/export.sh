# Takes shared, mount, clients. A client's root is nobody here: only the scheduler makes home folders.
require_mark
require_mounted
mkdir -p "$shared"
for client in "${clients[@]}"; do
    echo "$shared $client(rw,sync,no_subtree_check)"
done | put /etc/exports.d/rota.exports 644
if ((${#clients[@]})); then
    if has_systemd; then quietly systemctl enable nfs-server; fi
    quietly service nfs-kernel-server start
fi
quietly exportfs -ra
