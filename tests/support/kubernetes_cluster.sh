#!/bin/bash
# A real Kubernetes cluster of two nodes, in namespaces and cgroups of its own. See kubernetes_cluster.py.
#
#     kubernetes_cluster.sh machine FOLDER
#
# It lasts for as long as anyone has FOLDER/lifeline open. Each stage runs the next in new namespaces.
set -euo pipefail
stage=$1 top=$2
api=10.77.0.1 pki=$top/pki cgroup=$(basename "$top")
controllers=(cpu cpuacct cpuset memory devices freezer blkio pids)
apart=(unshare --net --mount --pid --ipc --uts --fork --kill-child --mount-proc)
export KUBECONFIG=$top/admin.conf KUBECACHEDIR=$top/cache

await() { until "$@" >/dev/null 2>&1; do sleep 0.1; done; }
daemon() { "${@:2}" >>"$top/log/$1" 2>&1 </dev/null & }

certify() { # NAME SUBJECT [ADDRESSES]
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout "$pki/$1.key" -out "$pki/$1.crt" \
        -subj "$2" -CA "$pki/ca.crt" -CAkey "$pki/ca.key" -addext basicConstraints=critical,CA:FALSE \
        -addext keyUsage=critical,digitalSignature -addext extendedKeyUsage=serverAuth,clientAuth \
        ${3:+-addext subjectAltName=$3} 2>/dev/null
    cat >"$top/$1.conf" <<END
{apiVersion: v1, kind: Config, current-context: it, contexts: [{name: it, context: {cluster: it, user: it}}],
 clusters: [{name: it, cluster: {server: "https://$api:6443", certificate-authority: $pki/ca.crt}}],
 users: [{name: it, user: {client-certificate: $pki/$1.crt, client-key: $pki/$1.key}}]}
END
}

make_keys() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout "$pki/ca.key" -out "$pki/ca.crt" \
        -subj /CN=ca -addext keyUsage=critical,keyCertSign 2>/dev/null
    openssl ecparam -name prime256v1 -genkey -noout -out "$pki/accounts.key"
    certify api /CN=api IP:$api,IP:127.0.0.1
    certify admin /O=system:masters/CN=admin
    for i in 1 2; do certify n$i /O=system:nodes/CN=system:node:n$i IP:10.77.0.1$i; done
}

pack_image() { # NAME, from what is in $root
    local parts=$top/images/$1
    mkdir "$parts"
    tar -C "$root" -cf "$parts/layer.tar" .
    cat >"$parts/config.json" <<END
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Env": ["PATH=/opt/image/bin:/usr/bin:/bin", "IMAGE=$1", "ROTA_SIMULATED_GPUS=1"],
            "Cmd": ["sleep", "86400"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(openssl sha256 -r "$parts/layer.tar" | cut -d' ' -f1)"]}}
END
    echo '[{"Config": "config.json", "RepoTags": ["localhost/'"$1"':test"], "Layers": ["layer.tar"]}]' >"$parts/manifest.json"
    tar -C "$parts" -cf "$parts.tar" manifest.json config.json layer.tar
}

make_images() { # from this machine's own files: `busybox`, and `python`, which has bash too
    local root=$top/images/root python library
    mkdir -p "$root"/{bin,etc,tmp,usr/bin}
    chmod 1777 "$root/tmp"
    cp "$(command -v busybox)" "$root/bin/"
    chroot "$root" /bin/busybox --install -s /bin
    pack_image busybox
    python=$(readlink -f /usr/bin/python3) library=usr/lib/$(basename "$python")
    cp "$python" "$root/usr/bin/python3"
    cp /bin/bash "$root/bin/"
    tar -C / --exclude={'config-*',test,asyncio,distutils,ensurepip,lib2to3,pydoc_data,unittest,xml} -cf - "$library" |
        tar -C "$root" -xf -
    ldd "$python" /bin/bash "/$library"/lib-dynload/*.so | grep -oP '\s\K/\S+(?= \()' | sort -u |
        xargs cp -L --parents -t "$root"
    pack_image python
}

make_gpu_runtime() { # a stand-in for NVIDIA's: runc, with a driver where GKE mounts it, and devices that are /dev/null
    mkdir -p "$top"/driver/{bin,lib64}
    cp /usr/lib/*/libz.so.1 "$top/driver/lib64/libcuda.so.1"
    printf '#!/bin/sh\necho GPU 0\n' >"$top/driver/bin/nvidia-smi"
    local mount='{"destination":"/usr/local/nvidia","source":"'$top/driver'","options":["bind","ro"]}'
    local null='"type":"c","major":1,"minor":3,"fileMode":438'
    cat >"$top/gpu-runtime" <<END
#!/bin/sh
for word; do
    [ "\$previous" != --bundle ] || sed -i -e 's|"mounts":\\[|&$mount,|' \\
        -e 's|"linux":{|&"devices":[{"path":"/dev/nvidiactl",$null},{"path":"/dev/nvidia0",$null}],|' \\
        "\$word/config.json"
    previous=\$word
done
exec runc "\$@"
END
    chmod -R a+rx "$top/driver" "$top/gpu-runtime"
}

machine() {
    mkdir -p "$pki" "$top"/{log,images}
    make_gpu_runtime
    trap 'find /sys/fs/cgroup/*/"$cgroup" -depth -type d -delete' EXIT
    for controller in "${controllers[@]}"; do
        for group in "$cgroup" "$cgroup"/n{1,2}; do mkdir -p "/sys/fs/cgroup/$controller/$group"; done
    done
    for group in "$cgroup" "$cgroup"/n{1,2}; do
        cp /sys/fs/cgroup/cpuset/cpuset.{cpus,mems} "/sys/fs/cgroup/cpuset/$group/"
    done
    make_keys
    "${apart[@]}" "$0" control "$top"
}

control() { # the first process of its namespaces, so all else ends with it
    ip link set lo up
    ip link add lan type bridge
    ip address add $api/24 dev lan
    ip link set lan up
    daemon relay "$PYTHON" "$(dirname "$0")/relay.py" "$LISTENER" $api 6443
    daemon etcd etcd --data-dir "$top/etcd" --unsafe-no-fsync \
        --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
        --listen-peer-urls http://127.0.0.1:2380
    daemon api kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$api --bind-address=$api \
        --tls-cert-file="$pki/api.crt" --tls-private-key-file="$pki/api.key" --client-ca-file="$pki/ca.crt" \
        --authorization-mode=Node,RBAC --service-account-issuer=test --service-cluster-ip-range=10.96.0.0/24 \
        --service-account-key-file="$pki/accounts.key" --service-account-signing-key-file="$pki/accounts.key" \
        --kubelet-preferred-address-types=InternalIP --kubelet-certificate-authority="$pki/ca.crt" \
        --kubelet-client-certificate="$pki/admin.crt" --kubelet-client-key="$pki/admin.key" \
        --enable-admission-plugins=PodNodeSelector,PodTolerationRestriction \
        --feature-gates=WatchList=false --enable-priority-and-fairness=false \
        --audit-policy-file="$top/audit.yaml" --audit-log-path="$top/audit.log"
    make_images
    for i in 1 2; do
        daemon n$i "${apart[@]}" "$0" enter_cgroups "$top" $i
        await test -d "$top/n$i"
        ip link add n$i type veth peer name eth0 netns $!
        ip link set n$i master lan up
    done
    until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.5; done
    touch "$top/api.ready"
    daemon controllers kube-controller-manager --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 \
        --controllers=nodelifecycle,persistentvolume-binder,root-ca-cert-publisher,serviceaccount \
        --root-ca-file="$pki/ca.crt" --node-monitor-period=1s --node-monitor-grace-period=12s \
        --pvclaimbinder-sync-period=1s --flex-volume-plugin-dir="$top/flex"
    daemon scheduler kube-scheduler --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0
    wait
}

enter_cgroups() {
    for controller in "${controllers[@]}"; do echo $$ >"/sys/fs/cgroup/$controller/$cgroup/n$1/cgroup.procs"; done
    exec unshare --cgroup "$0" node "$top" "$1"
}

confine_node() { # nothing that the kubelet changes may be the machine's own
    umount --lazy /sys/fs/cgroup
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for controller in "${controllers[@]}"; do
        mount --mkdir -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$controller"
    done
    mount -t tmpfs tmpfs /run
    mount --bind "$own/lib" /var/lib
    mount --bind "$own/log" /var/log
    for setting in vm/{overcommit_memory=1,panic_on_oom=0} kernel/{panic=10,panic_on_oops=1} \
        kernel/keys/root_max{keys=1000000,bytes=25000000}; do
        echo "${setting#*=}" >"$own/${setting##*/}"
        mount --bind "$own/${setting##*/}" "/proc/sys/${setting%=*}"
    done
    mount --make-rshared /
}

node() {
    local i=$1 own=$top/n$1
    mkdir -p "$own"/{lib,log,cni}
    hostname "n$i"
    confine_node
    await ip link show eth0
    ip link set lo up
    ip address add "10.77.0.1$i/24" dev eth0
    ip link set eth0 up
    ip route add "10.78.$((3 - i)).0/24" via "10.77.0.1$((3 - i))"
    cat >"$own/cni/pods.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods", "isGateway": true,
 "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.78.$i.0/24"}]], "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
    cat >"$own/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:test"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "$CNI", conf_dir = "$own/cni" }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
runc = { runtime_type = "io.containerd.runc.v2" }
nvidia = { runtime_type = "io.containerd.runc.v2", options = { BinaryName = "$top/gpu-runtime" } }
END
    cat >"$own/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: $pki/ca.crt}}
tlsCertFile: $pki/n$i.crt
tlsPrivateKeyFile: $pki/n$i.key
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
resolvConf: ""
makeIPTablesUtilChains: false
volumePluginDir: $own/flex
nodeLeaseDurationSeconds: 8
nodeStatusUpdateFrequency: 2s
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: 0%, imagefs.available: 0%}
END
    daemon "n$i.containerd" containerd --config "$own/containerd.toml"
    await test -S /run/containerd/containerd.sock
    for image in "$top"/images/*.tar; do ctr --namespace k8s.io images import "$image"; done
    await test -e "$top/api.ready"
    mkfifo "$own/switch"
    while :; do # one line to the switch kills the kubelet, and the next starts it again
        daemon "n$i.kubelet" kubelet --config="$own/kubelet.yaml" --kubeconfig="$top/n$i.conf" --node-ip="10.77.0.1$i"
        read -r
        kill -KILL $!
        read -r
    done <>"$own/switch"
}

if [ "$stage" = control ]; then
    control &
    cat # the lifeline
else
    "$stage" "${@:3}"
fi
