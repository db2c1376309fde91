"""moto as AWS, with a real machine behind each running instance. It runs as a program, in SkyPilot's Python.

A machine is a folder, which is its disk, and an sshd in mount, pid and host name namespaces of its own. It boots as
its user data says. A test steers it through files beside the disks:

    fault   an error code and a message for every RunInstances, or with a third line for those in one region
    frozen  while this is there, no machine boots
    denied  while this is there, every call fails to authenticate
"""

import base64
import io
import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import yaml
from moto.ec2.models import ec2_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

FOLDER, LAYERS = Path(sys.argv[1]), sys.argv[2]
REGIONS = ("us-east-1", "us-west-2")
FROM_ETC = ("alternatives", "bash.bashrc", "ld.so.cache", "nsswitch.conf", "profile", "python3", "python3.11")

BOOT = f"""
set -e
mount --bind "$1" "$1"; cd "$1"
mount -t overlay -o lowerdir={FOLDER}/firmware:{LAYERS}:/usr overlay usr
mount --rbind /dev dev; mount -t proc proc proc; mount -t tmpfs -o mode=755 tmpfs run; mkdir run/sshd
pivot_root . mnt; umount -l /mnt
hostname machine
ulimit -Sn 1024
sh /etc/bootcmd >/var/log/boot 2>&1 || true
/usr/sbin/sshd -E /var/log/sshd -o ListenAddress="$2" -o PidFile=none -o SetEnv=ROTA_SIMULATED_GPUS=1
exec python3 -c 'import os, time
while True:
    try: os.wait()
    except ChildProcessError: time.sleep(1)'
"""


class Machine:
    def __init__(self, instance):
        self.instance, self.disk, self.process = instance, FOLDER / "disks" / instance.id, None

    def follow(self):
        state = self.instance.state
        if self.process and (button := self.disk / "var/power-button").exists():
            button.unlink()
            self.instance.terminate() if self.instance.lifecycle == "spot" else self.instance.stop()
        elif state == "running" and not self.process and not (FOLDER / "frozen").exists():
            self.boot()
        elif state != "running" and self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def boot(self):
        if not self.disk.exists():
            self.install()
        for address in (self.instance.public_ip, self.instance.private_ip):
            subprocess.run(["ip", "address", "replace", f"{address}/32", "dev", "lo"], check=True)
        unshare = ["unshare", "--mount", "--pid", "--uts", "--kill-child"]
        command = [*unshare, "sh", "-c", BOOT, "boot", self.disk, self.instance.public_ip]
        self.process = subprocess.Popen(command, env={"PATH": "/usr/sbin:/usr/bin"}, stdin=subprocess.DEVNULL)

    def install(self):
        """Apply the user data. This is the part of cloud-init that SkyPilot and Rota use."""
        data = self.instance.user_data
        settings = yaml.safe_load(data.decode() if hasattr(data, "decode") else base64.b64decode(data))
        (user,), disk = settings["users"], self.disk
        name = user["name"]
        for folder in ("usr", "dev", "proc", "sys", "run", "mnt", "tmp", "root", "var/log", "etc/ssh", "etc/pam.d"):
            (disk / folder).mkdir(parents=True)
        (disk / "etc/apt/apt.conf.d").mkdir(parents=True)
        (disk / "home" / name / ".ssh").mkdir(parents=True)
        for link in ("bin", "sbin", "lib", "lib64"):
            (disk / link).symlink_to(f"usr/{link}")
        copied = [path for each in FROM_ETC if os.path.exists(path := f"/etc/{each}")]
        subprocess.run(["cp", "-a", *copied, disk / "etc"], check=True)
        files = {
            "etc/passwd": f"root:*:0:0::/root:/bin/sh\nsshd:*:99:99::/:/bin/false\n"
            f"{name}:*:1000:1000::/home/{name}:{user['shell']}\n",
            "etc/group": f"root:x:0:\n{name}:x:1000:\n",
            "etc/hosts": "127.0.0.1 localhost machine\n",
            "etc/resolv.conf": "",
            "etc/sudoers": "Defaults !pam_acct_mgmt, !pam_session, !pam_setcred, !use_pty\n"
            f'Defaults secure_path="/usr/sbin:/usr/bin"\n{name} {user["sudo"]}\n',
            "etc/pam.d/other": "auth required pam_permit.so\n",
            "etc/ssh/sshd_config": "HostKey /etc/ssh/key\nStrictModes no\n",
            "etc/bootcmd": "\n".join(settings["bootcmd"]),
            f"home/{name}/.ssh/authorized_keys": "\n".join(user["ssh_authorized_keys"]),
        }
        for path, text in files.items():
            (disk / path).write_text(text)
        (disk / "tmp").chmod(0o1777)
        os.chown(disk / "home" / name, 1000, 1000)
        subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", disk / "etc/ssh/key"], check=True)


def write_firmware():
    """Write stand-ins for what systemd would provide, since the machines have none."""
    (folder := FOLDER / "firmware/sbin").mkdir(parents=True)
    noted = 'echo "$*" >>/var/log/systemctl; exit 1'
    programs = {
        "poweroff": "touch /var/power-button",
        "systemd-run": "exit 1",
        "loginctl": "exit 1",
        "systemctl": noted,
    }
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)


def open_the_default_networks():
    """Give the default networks an internet gateway. An empty moto has none, and then SkyPilot uses no subnet."""
    for backend in backends():
        vpc, gateway = backend.get_default_vpc(), backend.create_internet_gateway()
        backend.attach_internet_gateway(gateway.id, vpc.id)
        for table in backend.route_tables.values():
            backend.create_route(table.id, "0.0.0.0/0", gateway_id=gateway.id)


def backends():
    return [ec2_backends["123456789012"][region] for region in REGIONS]


def with_faults(moto, turn):
    def refusal(code, message, status):
        error = f"<Errors><Error><Code>{code}</Code><Message>{message}</Message></Error></Errors>"
        return Response(f"<Response>{error}</Response>", status)

    @Request.application
    def answer(request):
        body = request.get_data()
        if (FOLDER / "denied").exists():
            return refusal("AuthFailure", "AWS was not able to validate the provided access credentials", 401)
        if b"Action=RunInstances" in body and (FOLDER / "fault").exists():
            code, message, *region = (FOLDER / "fault").read_text().splitlines()
            if "".join(region) in request.headers["Authorization"]:
                return refusal(code, message, 400)
        with turn:
            return Response.from_app(moto, request.environ | {"wsgi.input": io.BytesIO(body)}, True)

    return answer


def main():
    os.umask(0o022)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    write_firmware()
    open_the_default_networks()
    turn, machines = threading.Lock(), {}
    server = make_server("127.0.0.1", 5000, with_faults(DomainDispatcherApplication(create_backend_app), turn), True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("ready", flush=True)
    while True:
        time.sleep(0.1)
        with turn:
            for instance in (each for backend in backends() for each in backend.all_instances()):
                if instance.user_data:
                    machines.setdefault(instance.id, Machine(instance)).follow()


main()
