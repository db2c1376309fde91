"""Prints a description of a host as JSON. It runs there as root and changes nothing. ../surveys.py has the fields."""

import glob
import grp
import json
import os
import pwd
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from xml.etree import ElementTree


def run(*command: str) -> str:
    """Return a command's output, or an empty string if the host does not have the command."""
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300).stdout.strip()


def read(path: str) -> str:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read().strip()
    return ""


def installed(*patterns: str) -> "dict[str, str]":
    listing = run("dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status} ${Version}\n", *patterns)
    return {row[0]: row[2] for row in map(str.split, listing.splitlines()) if row[1] == "installed"}


def slurm_on_offer() -> str:
    with tempfile.TemporaryDirectory() as lists:
        os.chmod(lists, 0o755)
        elsewhere = [f"-oDir::State::lists={lists}", "-oDir::Cache::pkgcache=", "-oDir::Cache::srcpkgcache="]
        run("apt-get", *elsewhere, "-oAcquire::Languages=none", "update")
        found = re.search(r"Candidate: (\d\S*)", run("apt-cache", *elsewhere, "policy", "slurm-client"))
    return found[1] if found else ""


def gpus() -> "dict[str, object]":
    if not shutil.which("nvidia-smi"):
        return {}
    report = run("nvidia-smi", "--query", "--xml-format")
    try:
        cards = ElementTree.fromstring(report).findall("gpu")
    except ElementTree.ParseError:
        return {"gpu_error": report.partition("\n")[0] or "it printed nothing"}
    whole = [card for card in cards if card.findtext("mig_mode/current_mig") != "Enabled"]
    return {
        "cards": [{"model": card.findtext("product_name"), "minor": card.findtext("minor_number")} for card in whole],
        "split_cards": len(cards) - len(whole),
    }


def leftovers() -> "list[str]":
    """Return the folders that deleting the cluster would remove, and that have files already."""
    folders = "/etc/slurm", "/etc/munge", "/var/lib/slurm", "/var/log/slurm"
    return [folder for folder in folders if any(files for _, _, files in os.walk(folder))]


def unmounted(shared: str) -> str:
    """Return the mount point in /etc/fstab at or above that folder, if it is not mounted."""
    listed = run("findmnt", "--fstab", "--noheadings", "--output=TARGET").splitlines()
    mounted = run("findmnt", "--list", "--noheadings", "--output=TARGET").splitlines()
    points = {each.rstrip("/") for each in listed} - {"", *mounted}
    return next((point for point in points if f"{shared}/".startswith(f"{point}/")), "")


def accounts(names: "list[str]", uids: "list[int]", gids: "list[int]") -> "dict[str, object]":
    """Look up those users and groups one by one, since a directory service may not list them."""
    users, groups = [], {}
    for name, uid in zip(names, uids):  # noqa: B905 (an old host must be told so, and not crash)
        with suppress(KeyError):
            users.append(pwd.getpwnam(name))
        with suppress(KeyError):
            users.append(pwd.getpwuid(uid))
    for gid in gids:
        with suppress(KeyError):
            groups[gid] = grp.getgrgid(gid).gr_name
    return {
        "uids": {user.pw_name: user.pw_uid for user in users},
        "homes": {user.pw_name: user.pw_dir for user in users},
        "groups": groups,
        "sudoers": [name for name in {user.pw_name for user in users} if " may run " in run("sudo", "-l", "-U", name)],
    }


def survey(shared: str, wanted: str, connection: str) -> "dict[str, object]":
    os.environ.update(PATH=f"{os.environ['PATH']}:/usr/sbin", LC_ALL="C")
    names, uids, gids = json.loads(wanted)
    packages = installed("slurm-client", "slurmd", "slurmctld", "slurmdbd", "slurm-smd*", "munge")
    traces = [path for path in ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf") if os.path.exists(path)]
    folders = {name: os.path.join(shared, name) for name in names}
    return {
        "name": socket.gethostname().partition(".")[0],
        "address": connection.split()[2],
        "port": connection.split()[3],
        "key": next((" ".join(read(path).split()[:2]) for path in sorted(glob.glob("/etc/ssh/ssh_host_*.pub"))), ""),
        "has_apt": bool(shutil.which("apt-get")),
        "sshd_includes": "/etc/ssh/sshd_config.d/" in read("/etc/ssh/sshd_config"),
        "mark": read("/etc/rota-cluster"),
        "slurm_traces": [*packages, *traces, *filter(None, map(shutil.which, ("slurmd", "slurmctld")))],
        "leftovers": leftovers(),
        "slurm_version": packages.get("slurm-client") or slurm_on_offer(),
        "has_mysql": bool(installed("mysql-server*")),
        "cpus": os.cpu_count(),
        "memory": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "shared_exists": os.path.isdir(shared),
        "shared_has_files": os.path.isdir(shared) and bool(os.listdir(shared)),
        "shared_source": run("findmnt", "--noheadings", "--output=SOURCE", "--mountpoint", shared).split("\n")[-1],
        "shared_mount": run("findmnt", "--noheadings", "--output=TARGET", "--target", shared).split("\n")[-1],
        "unmounted": unmounted(shared),
        "folder_owners": {name: os.stat(path).st_uid for name, path in folders.items() if os.path.exists(path)},
        **accounts(names, uids, gids),
        **gpus(),
    }


if __name__ == "__main__":
    json.dump(survey(*sys.argv[1:]), sys.stdout)
