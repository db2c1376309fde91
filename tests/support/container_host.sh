#!/bin/bash
# A real Podman or Docker, in namespaces and cgroups of its own, with no route out. See containers.py.
#
#     container_host.sh outside FOLDER (podman | docker) [USER]
#     container_host.sh beside FOLDER podman "" COMMAND...
#
# It lasts for as long as its stdin is open. It shares this machine's process ids, as a real daemon does.
set -euo pipefail
stage=$1 top=$2 daemon=$3 user=${4:-}
cgroup=$(basename "$top")
controllers=(cpu cpuacct cpuset memory devices freezer blkio pids systemd unified)
podman_variables=(
    PATH="${ROTA_TEST_PODMAN:-}/bin:/usr/sbin:/usr/bin" HOME="$top/data/runtime" ${user:+XDG_RUNTIME_DIR=$top/data/runtime}
    CONTAINERS_CONF="$top/containers.conf" CONTAINERS_STORAGE_CONF="$top/storage.conf"
)

join() { for group in /sys/fs/cgroup/*/"$cgroup"; do echo $BASHPID >"$group/cgroup.procs"; done; }

beside() {
    join
    exec nsenter --target "$(cat "$top/pid")" --mount --net --cgroup env -i "${podman_variables[@]}" "${@:5}"
}

outside() {
    for controller in "${controllers[@]}"; do mkdir "/sys/fs/cgroup/$controller/$cgroup"; done
    cp /sys/fs/cgroup/cpuset/cpuset.{cpus,mems} "/sys/fs/cgroup/cpuset/$cgroup/"
    (
        join
        echo $BASHPID >"$top/pid"
        # With PIDS_OF, it has the process ids of that process's namespace instead.
        exec ${PIDS_OF:+nsenter --target "$PIDS_OF" --pid} unshare ${PIDS_OF:+--mount-proc} --mount --net --cgroup \
            --propagation private "$0" inside "$top" "$daemon" "$user"
    ) >"$top/log" 2>&1 </dev/null &
    disown
    cat >/dev/null
    until find /sys/fs/cgroup/*/"$cgroup" -depth -type d -delete 2>/dev/null; do
        find /sys/fs/cgroup/*/"$cgroup" -name cgroup.procs -exec cat {} + 2>/dev/null | xargs -r kill -9 2>/dev/null || true
        compgen -G "/sys/fs/cgroup/*/$cgroup" >/dev/null || break
        sleep 0.1
    done
}

inside() {
    ip link set lo up
    umount --lazy /sys/fs/cgroup
    mount -t tmpfs -o mode=755 cgroups /sys/fs/cgroup
    for controller in "${controllers[@]}"; do
        mkdir "/sys/fs/cgroup/$controller"
        case $controller in
        unified) mount -t cgroup2 cgroup2 /sys/fs/cgroup/unified ;;
        systemd) mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd ;;
        *) mount -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$controller" ;;
        esac
    done
    for folder in /run /var/lib /var/cache /var/tmp /dev/shm "$top/data"; do mount -t tmpfs scratch "$folder"; done
    mkdir "$top"/data/{etc,work}
    mount -t overlay overlay -o "lowerdir=/etc,upperdir=$top/data/etc,workdir=$top/data/work" /etc
    mkdir -p /etc/containers /etc/cdi /etc/docker
    mount --bind "$top/cdi" /etc/cdi
    echo '{"default": [{"type": "insecureAcceptAnything"}]}' >/etc/containers/policy.json
    printf '[[registry]]\nlocation = "localhost"\ninsecure = true\n' >/etc/containers/registries.conf
    mount --make-rshared /
    /usr/bin/python3 -I "$(dirname "$0")/registry.py" "$top/registry" 5000 &
    "start_$daemon"
}

start_podman() {
    local tools=$ROTA_TEST_PODMAN become=() rootless=false
    [ -z "$user" ] || become=(setpriv --reuid "$user" --regid "$user" --init-groups) rootless=true
    cat >"$top/containers.conf" <<END
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
netns = "host"
seccomp_profile = "$tools/share/containers/seccomp.json"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
retry = 0
conmon_path = ["$tools/bin/conmon"]
helper_binaries_dir = ["$tools/lib/podman", "$tools/libexec/podman", "$tools/bin"]
[network]
network_config_dir = "$top/data/networks"
END
    cat >"$top/storage.conf" <<END
[storage]
driver = "overlay"
graphroot = "$top/data/images"
runroot = "$top/data/run"
[storage.options.overlay]
mountopt = "nodev"
ignore_chown_errors = "$rootless"
END
    install -d -m 700 -o "${user:-root}" "$top/data/runtime"
    exec "${become[@]}" env -i "${podman_variables[@]}" podman system service --time 0 "unix://$top/socket"
}

start_docker() {
    local tools=$ROTA_TEST_DOCKER
    echo '{}' >/etc/docker/daemon.json
    mkdir -m 755 "$top/bin"
    install "$(dirname "$0")/nvidia_hook.py" "$top/bin/nvidia-container-runtime-hook"
    exec env -i PATH="$top/bin:$tools/usr/sbin:$tools/usr/bin:/usr/sbin:/usr/bin" LD_LIBRARY_PATH="$tools/lib/x86_64-linux-gnu" \
        dockerd --host "unix://$top/socket" --data-root "$top/data/images" --bridge none --iptables=false \
        --ip-forward=false --default-ulimit nofile=1024:1024 --oom-score-adjust 0
}

"$stage" "$@"
