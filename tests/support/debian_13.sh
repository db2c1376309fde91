#!/bin/bash
# debian_13.sh FOLDER builds the Debian 13 machine that guests.py boots. It needs root, debootstrap and dpkg-dev.
# Nothing is done if FOLDER was built from this script and these dependencies of Rota's.
#
#   FOLDER/disk, vmlinuz, initrd   the machine
#   FOLDER/key                     logs in to it as anyone
#   FOLDER/root/                   the same files unpacked, with Slurm and MariaDB installed as well
set -euo pipefail
folder=$(realpath -m "$1")
root=$folder/root

installed=(
    systemd-sysv udev dbus dbus-user-session libpam-systemd polkitd kmod tiny-initramfs
    openssh-server sudo e2fsprogs procps iproute2 ca-certificates busybox-static bubblewrap python3 python3-venv
    podman buildah slirp4netns crun uidmap passt fuse-overlayfs nftables catatonit nfs-kernel-server
)
slurm=(mariadb-server munge slurm-client slurmctld slurmd slurmdbd)
installable=("${slurm[@]}" python3-venv rclone) # the machine has no route out, so apt finds these on its disk

requirements=$(python3 -c 'import sys, tomllib
project = tomllib.load(sys.stdin.buffer)
print(*project["project"]["dependencies"], *project["build-system"]["requires"], sep="\n")' <"$(dirname "$0")/../../pyproject.toml")
recipe=$(cat "$0" - <<<"$requirements" | sha256sum)
[ "$(cat "$folder/recipe" 2>/dev/null)" != "$recipe" ] || exit 0

# Runs a command in the root. Its mounts end with it.
inside() {
    unshare --mount --propagation private sh -ec 'mount -t proc proc "$0/proc"
        exec chroot "$0" env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive "$@"' "$root" "$@"
}

# Prints where this machine gets the Debian archive that has this label.
mirror() {
    apt-get indextargets --format '$(REPO_URI)' "Label: $1" 'Identifier: Packages' | sort -u | sed -n 1p
}

forbid_starting_services() {
    printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
    chmod +x "$root/usr/sbin/policy-rc.d"
}

install_packages() {
    apt-get update
    debootstrap --variant=minbase trixie "$root" "$(mirror Debian)"
    # slurmdbd does not start with the libmariadb3 of the main archive.
    echo "deb $(mirror Debian-Security) trixie-security main" >>"$root/etc/apt/sources.list"
    echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/no-sync"
    forbid_starting_services
    inside apt-get update
    inside apt-get install --yes --no-install-recommends "${installed[@]}"
    inside apt-get install --yes --no-install-recommends linux-image-cloud-amd64
    inside apt-get clean
    rm "$root/usr/sbin/policy-rc.d"
}

keep_installable_packages() {
    local package
    mkdir -p "$root/srv/debs/partial"
    inside apt-get install --yes --no-install-recommends --download-only --reinstall -o Dir::Cache::archives=/srv/debs \
        "${installable[@]}"
    (
        cd "$root/srv/debs"
        for package in *.deb; do mv "$package" "${package%%_*}.deb"; done # apt would read the % of a version as an escape
        dpkg-scanpackages . >Packages
    )
    echo 'deb [trusted=yes] file:/srv/debs ./' >"$root/etc/apt/sources.list"
    inside apt-get update
}

# Rota's dependencies go in /srv/libraries. For each, pip finds a wheel that only points there, which is quick to install.
# /srv/venv is what `pip install` of the checkout would give, and guests.py brings the checkout.
install_libraries() {
    python3 -m pip install --python-version 3.13 --only-binary :all: --no-compile --target "$root/srv/libraries" \
        --requirement /dev/stdin nvidia-ml-py <<<"$requirements" # the last release needs that one too
    inside python3 -m compileall -q --invalidation-mode unchecked-hash /srv/libraries
    mkdir "$root/srv/wheels"
    inside python3 - <<'END'
import importlib.metadata, pathlib, zipfile

for library in importlib.metadata.distributions(path=["/srv/libraries"]):
    name = library.name.replace("-", "_")
    release = f"{name}-{library.version}"
    with zipfile.ZipFile(f"/srv/wheels/{release}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.pth", "/srv/libraries")
        wheel.writestr(f"{release}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {library.version}\n")
        wheel.writestr(f"{release}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{release}.dist-info/RECORD", "")
END
    printf '[global]\nno-index = true\nfind-links = /srv/wheels\ndisable-pip-version-check = true\n' >"$root/etc/pip.conf"
    inside python3 -m venv --without-pip /srv/venv
    printf '/srv/checkout/src\n/srv/libraries\n' >"$root/srv/venv/lib/python3.13/site-packages/rota.pth"
    printf '#!/srv/venv/bin/python\nfrom rota.cli.main import main\nmain()\n' >"$root/srv/venv/bin/rota"
    chmod +x "$root/srv/venv/bin/rota"
}

add_people() {
    ssh-keygen -q -t ed25519 -N '' -f "$folder/key"
    install -D -m 600 "$folder/key.pub" "$root/etc/skel/.ssh/authorized_keys"
    install -D -m 600 "$folder/key.pub" "$root/root/.ssh/authorized_keys"
    inside groupadd --gid 2000 lab
    inside useradd --create-home --shell /bin/bash --groups sudo admin
    inside useradd --create-home --shell /bin/bash --groups lab alice
    inside useradd --create-home --shell /bin/bash --groups lab bob
    inside useradd --create-home --shell /bin/bash carol
    echo 'admin ALL=(ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/admin"
}

# add_interface NAME MAC ADDRESS
add_interface() {
    printf '[Match]\nMACAddress=%s\n[Network]\nAddress=%s/24\nLinkLocalAddressing=no\n' "$2" "$3" \
        >"$root/etc/systemd/network/$1.network"
}

configure() {
    printf '/dev/vda / ext4 defaults 0 0\n/dev/vdb /srv/checkout ext4 ro 0 0\n' >"$root/etc/fstab"
    mkdir "$root/srv/checkout"
    rm -f "$root/etc/hostname" # the kernel's command line has it
    : >"$root/etc/machine-id"
    : >"$root/etc/resolv.conf"
    printf '127.0.0.1 localhost\n10.9.0.1 gpu1\n10.9.0.2 gpu2\n' >"$root/etc/hosts"
    add_interface ssh 52:54:00:00:02:15 10.0.2.15
    add_interface gpu1 52:54:00:09:00:01 10.9.0.1
    add_interface gpu2 52:54:00:09:00:02 10.9.0.2
    inside systemctl enable systemd-networkd
    # These would only spend emulated time.
    inside systemctl disable nfs-server nfs-blkmap rpcbind.service podman.service podman-auto-update.service podman-restart.service
    inside systemctl mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer e2scrub_reap.service \
        fstrim.timer getty.target ldconfig.service
    inside sh -c 'mktirfs -o /boot/initrd -m no -M no --include-modules=virtio_pci,virtio_blk,ext4 "$(ls /lib/modules)"'
}

build() {
    install_packages
    keep_installable_packages
    install_libraries
    add_people
    configure
    cp "$root"/boot/vmlinuz-* "$folder/vmlinuz"
    cp "$root/boot/initrd" "$folder/initrd"
    mke2fs -q -t ext4 -d "$root" "$folder/disk" 16G
    forbid_starting_services
    inside apt-get install --yes --no-install-recommends "${slurm[@]}"
}

umask 022
rm -rf --one-file-system "$root" "$folder"/{recipe,disk,key,key.pub}
mkdir -p "$folder"
echo "Building Debian 13 in $folder. The log is $folder/log."
exec 3>&2
trap '[ $? = 0 ] || tail -n 30 "$folder/log" >&3' EXIT
build >"$folder/log" 2>&1
echo "$recipe" >"$folder/recipe"
