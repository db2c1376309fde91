# Takes identity, packages. The mark comes first, so that half an installation is known for this cluster's.
[ ! -s /etc/rota-cluster ] || is_marked || fail "it has joined another cluster since it was checked"
echo "$identity" | put /etc/rota-cluster 644
statuses=$(dpkg-query --show --showformat='${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u || true)
if [ "$statuses" != installed ]; then
    # Its package starts slurmd, which with no settings asks DNS for them for minutes. slurm.sh replaces this file.
    unit=/etc/systemd/system/slurmd.service.d/rota.conf
    [ -e $unit ] || printf '[Unit]\nConditionPathExists=/etc/slurm/slurm.conf\n' | put $unit 644
    quietly dpkg --configure --pending 2>/dev/null || true # after an interruption; apt says what is still wrong
    apt_get update
    apt_get install --no-remove --no-install-recommends "${packages[@]}"
fi
if command -v slurmd >/dev/null; then slurmd -C; fi
