# Takes identity, packages. The mark comes first, so that half an installation is known for this cluster's.
[ ! -s /etc/rota-cluster ] || is_marked || fail "it has joined another cluster since it was checked"
echo "$identity" | put /etc/rota-cluster 644
statuses=$(dpkg-query --show --showformat='${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u || true)
if [ "$statuses" != installed ]; then
    quietly dpkg --configure --pending 2>/dev/null || true # after an interruption; apt says what is still wrong
    apt_get update
    apt_get install --no-remove --no-install-recommends "${packages[@]}"
fi
if command -v slurmd >/dev/null; then slurmd -C; fi
