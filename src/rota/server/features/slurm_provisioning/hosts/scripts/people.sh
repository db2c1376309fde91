# Takes shared, mount, roles, open_to_users, sudoers, people. Each person is "NAME UID GROUP GID KIND", and then a key on
# each line. It prints a line for each person whom it must leave out. It follows withdraw.sh, and only gives.

has_own_sudo() { ! is_made_here "$1" && [[ $(sudo -l -U "$1" 2>/dev/null) == *" may run "* ]]; }

# Never takes over an account, a uid, a gid or a folder that is someone else's.
enrol() {
    local name=$1 uid=$2 group=$3 gid=$4 kind=$5 home=$shared/$1
    if getent passwd "$name" >/dev/null; then
        [ "$(id -u "$name")" = "$uid" ] || { echo "$name is left out: they have another uid there."; return 1; }
        if [ "$kind" = rota-users ] && has_own_sudo "$name"; then
            if [ ! -e "$keys/$name" ] && [[ " ${sudoers[*]} " != *" $name "* ]]; then
                echo "$name is left out: that account has sudo there. Take it away, or run \`rota cluster create\` again."
                return 1
            fi
            echo "$name has sudo there, which Rota did not give."
        fi
    elif getent passwd "$uid" >/dev/null; then
        echo "$name is left out: uid $uid is someone else's there."; return 1
    elif [ -e "$home" ] && [ "$(stat -Lc %u "$home")" != "$uid" ]; then # its owner would write their .bashrc
        echo "$name is left out: $home is someone else's."; return 1
    else
        getent group "$gid" >/dev/null || groupadd --gid "$gid" "$group" >&2 || true
        [ "$(getent group "$gid" | cut -d: -f1)" = "$group" ] || { echo "$name is left out: gid $gid is taken there."; return 1; }
        useradd --no-log-init --no-create-home --uid "$uid" --gid "$gid" --home-dir "$home" --shell /bin/bash \
            --comment "$made_here" --password '*' "$name" >&2 || fail "no account could be made for $name"
    fi
    if has_role scheduler && [ ! -e "$home" ]; then
        rm -rf "$shared/.rota-new"
        # mkdir fails if someone has put a folder of links there meanwhile, which cp would write through.
        { mkdir -m 700 "$shared/.rota-new" && cp -rT /etc/skel "$shared/.rota-new" && chown -R "$uid:$gid" "$shared/.rota-new" &&
            mv -T "$shared/.rota-new" "$home"; } || fail "no home folder could be made for $name"
    fi
    if has_role scheduler && [ "$(stat -Lc %u "$home")" != "$uid" ]; then echo "$home is not $name's."; fi
}

require_mark
if has_role scheduler; then require_mounted; fi
for group in rota-admins rota-users; do groupadd --system --force $group; done
for person in "${people[@]}"; do
    read -r name uid group gid kind <<<"$person"
    enrol "$name" "$uid" "$group" "$gid" "$kind" || continue
    ! is_made_here "$name" || usermod --expiredate '' "$name" >&2
    if [ "$kind" = rota-admins ]; then
        join "$name" rota-admins
        leave "$name" rota-users
    else
        make_user "$name"
    fi
    tail -n +2 <<<"$person" | put "$keys/$name" 644
done
echo '%rota-admins ALL=(ALL:ALL) NOPASSWD: ALL' | put /etc/sudoers.d/rota 440

drop_in=/etc/ssh/sshd_config.d/rota.conf
usual=$(sshd -T | sed -n 's/^authorizedkeysfile //p')
wanted=$(
    [ -n "$open_to_users" ] || echo 'DenyGroups rota-users'
    echo 'Match Group rota-admins,rota-users'
    echo "AuthorizedKeysFile $keys/%u $usual"
)
if [ "$wanted" != "$(cat $stamps/sshd 2>/dev/null)" ] || [ "$wanted" != "$(cat $drop_in 2>/dev/null)" ]; then
    echo "$wanted" | put $drop_in 644
    sshd -t || { rm $drop_in; fail "sshd refused Rota's settings, so they were taken back"; }
    quietly service ssh reload
    echo "$wanted" | put $stamps/sshd 600
fi
