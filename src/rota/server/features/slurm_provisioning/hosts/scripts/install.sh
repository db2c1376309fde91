# Takes identity, packages, and runtimes, of which the first that apt offers is installed.
# The mark comes first, so that half an installation is known for this cluster's.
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
has_runtime() { command -v apptainer >/dev/null || command -v singularity >/dev/null; }
for runtime in "${runtimes[@]}"; do
    if ! has_runtime && apt-get --simulate install --no-remove "$runtime" >/dev/null 2>&1; then
        apt_get install --no-remove --no-install-recommends "$runtime"
    fi
done
if has_runtime; then echo "It runs images."; fi
if command -v slurmd >/dev/null; then slurmd -C; fi
