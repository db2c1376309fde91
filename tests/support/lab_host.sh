#!/bin/bash
# A Debian machine in namespaces and cgroups of its own, whose changes stay in memory. See lab_hosts.py.
#
#     lab_host.sh outside FOLDER NAME
#
# It prints a line when it is ready, and lasts for as long as its stdin is open.
set -euo pipefail
stage=$1 top=$2 name=$3
cgroup=rota-test-$(basename "$top")-$name
controllers=(cpu cpuacct cpuset memory devices freezer systemd)

outside() {
    for controller in "${controllers[@]}"; do mkdir "/sys/fs/cgroup/$controller/$cgroup"; done
    cp /sys/fs/cgroup/cpuset/cpuset.{cpus,mems} "/sys/fs/cgroup/cpuset/$cgroup/"
    (
        for group in /sys/fs/cgroup/*/"$cgroup"; do echo $BASHPID >"$group/cgroup.procs"; done
        exec unshare --mount --net --pid --uts --ipc --cgroup --mount-proc --kill-child "$0" inside "$top" "$name"
    ) || true
    until find /sys/fs/cgroup/*/"$cgroup" -depth -type d -delete 2>/dev/null; do
        compgen -G "/sys/fs/cgroup/*/$cgroup" >/dev/null || break
        sleep 0.1
    done
}

own_files() {
    local layers=$top/layers
    mount -t tmpfs layers "$layers"
    for folder in /etc /usr /var; do
        mkdir -p "$layers/changes$folder" "$layers/work$folder"
        mount -t overlay overlay -o "lowerdir=$folder,upperdir=$layers/changes$folder,workdir=$layers/work$folder" $folder
    done
    mkdir -p "$layers"/dev/{pts,shm}
    cp -a /dev/{null,zero,full,random,urandom,tty,fd,stdin,stdout,stderr} "$layers/dev"
    ln -s pts/ptmx "$layers/dev/ptmx"
    chmod 1777 "$layers/dev/shm"
    mount --bind "$layers/dev" /dev
    mount -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts
    for folder in /run /home /srv /mnt; do mount -t tmpfs -o mode=755 empty $folder; done
    mkdir -m 1777 /run/lock
    mkdir /mnt/packages /mnt/lab
    mount --bind -o ro "$ROTA_TEST_HOST_PACKAGES" /mnt/packages
    mount --bind "$top/shared" /mnt/lab
}

own_cgroups() {
    mount -t sysfs sysfs /sys
    mount -t tmpfs -o mode=755 cgroups /sys/fs/cgroup
    for controller in "${controllers[@]}"; do
        mkdir "/sys/fs/cgroup/$controller"
        mount -t cgroup -o "${controller/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$controller"
    done
}

# With none of this machine's people, and none of its package sources.
as_if_new() {
    hostname "$name"
    echo "127.0.0.1 localhost" >/run/hosts
    echo "127.0.1.1 $name" >>/run/hosts
    mv /run/hosts /etc/hosts
    sed -Ei '/^[^:]*:[^:]*:([0-9]{4}|[0-5][0-9]{4}|[0-9]{6,}):/d' /etc/passwd /etc/group
    rm -f /etc/{passwd,group,shadow,gshadow,subuid,subgid}.lock /etc/{resolv.conf,subuid,subgid}
    pwconv && grpconv
    rm -rf /etc/apt/{apt.conf.d,sources.list.d}/* /var/lib/apt/lists/* /var/lib/man-db/auto-update
    echo "deb [trusted=yes] file:/mnt/packages ./" >/etc/apt/sources.list
    printf 'path-exclude=/usr/share/%s/*\n' doc man locale >/etc/dpkg/dpkg.cfg.d/lean
    printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
    chmod +x /usr/sbin/policy-rc.d
}

inside() {
    own_files
    own_cgroups
    as_if_new
    ip link set lo up
    echo ready
    cat >/dev/null # bash, as the first process, reaps the orphans meanwhile
    exit
}

"$stage"
