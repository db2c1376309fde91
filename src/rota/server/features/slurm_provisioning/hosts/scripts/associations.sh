# Takes orders, each the words of one call of sacctmgr. That fails when it has nothing to do.
set -f
for order in "${orders[@]}"; do
    said=$(sacctmgr --immediate $order 2>&1) || grep -Eqi 'nothing (new added|added|modified)|already exist' <<<"$said" ||
        fail "sacctmgr $order: $said"
done
