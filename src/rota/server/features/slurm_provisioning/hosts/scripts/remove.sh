# Takes identity, roles, mount. Accounts and every home folder stay. The mark goes last, so this can be run again.
is_marked || exit 0

for service in slurmd slurmctld slurmdbd munge; do stop $service; done
rm -f /run/slurmctld.pid # or its package would fail, trying to cancel the jobs
if has_role scheduler && command -v mariadb >/dev/null; then
    mariadb --execute 'select 1' >/dev/null 2>&1 || quietly service mariadb start
    mariadb --execute 'drop database if exists rota_slurm; drop user if exists slurm@localhost'
fi
mapfile -t packages < <(
    dpkg-query --show --showformat='${Package} ${db:Status-Status}\n' munge slurm{d,ctld,dbd,-client} 'slurm-wlm-*' 2>/dev/null |
        awk '$2 != "not-installed" { print $1 }'
)
((!${#packages[@]})) || apt_get purge "${packages[@]}"
rm -rf /etc/slurm /var/lib/slurm /var/log/slurm # a host that had files in these was refused
rm -f /etc/systemd/system/{munge,slurmctld,slurmd,slurmdbd}.service.d/rota.conf /etc/systemd/logind.conf.d/rota-cluster.conf
rmdir --ignore-fail-on-non-empty /etc/systemd/system/{munge,slurmctld,slurmd,slurmdbd}.service.d 2>/dev/null || true
reload_systemd

# The accounts that Rota made own files, so they are closed and not removed.
for name in $(getent passwd | awk -F: -v mark="$made_here" '$5 == mark { print $1 }'); do
    [ "$name" = "${SUDO_USER:-}" ] || usermod --expiredate 1 "$name"
done
rm -rf $keys /etc/ssh/sshd_config.d/rota.conf /etc/sudoers.d/rota
quietly service ssh reload
for group in rota-admins rota-users; do ! getent group $group >/dev/null || groupdel $group; done
own_lines first /etc/hosts
if [ -n "$mount" ]; then
    ! mountpoint --quiet "$mount" || umount --lazy "$mount"
    own_lines first /etc/fstab
fi
rm -rf $stamps /etc/rota-cluster
