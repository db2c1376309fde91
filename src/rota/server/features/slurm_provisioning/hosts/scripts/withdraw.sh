# Takes people, as people.sh does. Takes away the keys, sudo and accounts that they no longer have.
# It needs neither the scheduler nor the shared folder, so it works while those are down.
declare -A kinds held

require_mark
for person in "${people[@]}"; do
    read -r name uid _ _ kind <<<"$person"
    [ "$(id -u "$name" 2>/dev/null)" = "$uid" ] || continue # the account is someone else's, or is yet to be made
    kinds[$name]=$kind held[$name]=$(tail -n +2 <<<"$person")
done
for name in $({ ls $keys; getent group rota-admins | cut -d: -f4 | tr , '\n'; } 2>/dev/null | sort -u); do
    if [ -z "${kinds[$name]:-}" ]; then
        if is_made_here "$name" && [ "$name" != "${SUDO_USER:-}" ]; then usermod --expiredate 1 "$name"; fi
        rm -f "$keys/$name"
    elif [ -e "$keys/$name" ] && [ "$(cat "$keys/$name")" != "${held[$name]}" ]; then
        echo "${held[$name]}" | put "$keys/$name" 644
    fi
    if [ "${kinds[$name]:-}" != rota-admins ] && getent passwd "$name" >/dev/null; then make_user "$name"; fi
done
