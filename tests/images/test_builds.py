"""A build is a run of its owner's, with no rights that they lack. The accounts here have no subordinate ids."""

import io
import os
import subprocess
import tarfile
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import rota
from tests.images.test_images import home as home
from tests.images.test_images import write
from tests.support.containers import BUSYBOX, PYTHON
from tests.support.lab import until

MIB = 1 << 20
# Debian's apt and dpkg, and a repository of one package, which has a file of another user's.
WITH_APT = r"""
set -e
programs="/usr/bin/apt-get /usr/bin/dpkg /usr/bin/dpkg-deb /usr/bin/dpkg-split /usr/bin/tar /usr/sbin/ldconfig"
programs="$programs /usr/lib/apt/methods/file /usr/lib/apt/methods/copy /usr/lib/apt/methods/store"
mkdir -p root/repository root/etc/apt/apt.conf.d root/etc/apt/preferences.d root/var/lib/dpkg root/var/log/apt
mkdir -p root/var/cache/apt/archives root/var/lib/apt/lists package/DEBIAN package/usr/bin
cp -L --parents -t root $programs /usr/share/dpkg/*table $(ldd $programs | grep -oP '\s\K/\S+(?= \()' | sort -u)
touch root/var/lib/dpkg/status
echo 'deb [trusted=yes] copy:/repository ./' > root/etc/apt/sources.list
printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: b\n' > package/DEBIAN/control
printf '#!/bin/sh\nchown 42:43 /usr/bin/greet\n' > package/DEBIAN/postinst
printf '#!/bin/sh\necho hello\n' > package/usr/bin/greet
chmod 755 package/DEBIAN/postinst package/usr/bin/greet
dpkg-deb --root-owner-group --build package root/repository/greet.deb
cd root/repository && dpkg-scanpackages . > Packages
"""


@pytest.fixture
def website(tmp_path):
    """The address of a folder with one file, `fetched`."""
    (tmp_path / "fetched").write_text("from a URL\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def no_images_left(request):
    """The daemons outlast a test, and so would its images."""
    daemon = request.getfixturevalue("daemon" if "daemon" in request.fixturenames else "podman")
    before = daemon.images()
    yield
    for tag in daemon.images() - before:
        daemon.api.delete(f"/images/{tag}", params={"force": 1})


def inside(person, image, script):
    return person("run", "--image", image, "--", "sh", "-c", script, status=None).stdout


def test_what_public_dockerfiles_use_is_built(shared, podman, home, website):
    bob = podman.serve(shared).bob
    for name in ("src/kept", "src/left.log", "src/data/left", "src/data/kept.csv", "mounted"):
        write(bob, f"workspace/usual/{name}", f"{name}\n")
    write(bob, "workspace/usual/.dockerignore", "**/*.log\nsrc/data\n!src/data/*.csv\n")
    dockerfile = f"""# syntax=docker/dockerfile:1
ARG BASE=missing
FROM --platform=$BUILDPLATFORM ${{BASE}}
ARG WHO=1234
COPY --chown=$WHO:$WHO src /src
ADD --chmod=644 {website}/fetched /
RUN --mount=type=cache,target=/cache --mount=type=bind,source=mounted,target=/m <<END
cp /m /copied
echo again >> /cache/times && wc -l < /cache/times > /times
END
USER 1000
RUN id -u > /tmp/user
"""
    write(bob, "dockerfiles/usual.Dockerfile", dockerfile)
    bob("image", "update", "usual", "--build-arg", f"BASE={BUSYBOX}", env={"no_proxy": "127.0.0.1"})
    found = inside(bob, "usual", "find /src -type f -user 1234 | sort; cat /fetched /copied /times /tmp/user")
    assert found == "/src/data/kept.csv\n/src/kept\nfrom a URL\nmounted\n1\n1000\n"

    write(bob, "dockerfiles/usual.Dockerfile", dockerfile.replace("cp /m", "cp -f /m"))
    bob("image", "update", "usual", env={"no_proxy": "127.0.0.1"})  # with the same arguments and cache
    assert inside(bob, "usual", "cat /times") == "2\n"


def test_an_ordinary_user_adds_an_apt_package(shared, daemon, home):
    bob, folder = daemon.serve(shared).bob, home / "workspace" / "tools"
    bob.execute("mkdir", "-p", folder)
    bob.execute("bash", "-c", WITH_APT, cwd=folder, umask=0o022)
    dockerfile = f"""FROM {BUSYBOX}
COPY root /
ENV PATH=/usr/sbin:/usr/bin:/bin
RUN echo _apt:x:42:65534::/:/bin/false >> /etc/passwd
USER 1000
"""
    write(bob, "dockerfiles/tools.Dockerfile", dockerfile)
    assert "Unable to locate package gret" in bob("image", "update", "tools", "--apt", "gret", status=1).stderr
    assert (home / "dockerfiles" / "tools.Dockerfile").read_text() == dockerfile
    bob("image", "update", "tools", "--apt", "greet")
    assert inside(bob, "tools", "greet; stat -c %u:%g /usr/bin/greet") == "hello\n42:43\n"
    assert "--no-install-recommends greet" in (home / "dockerfiles" / "tools.Dockerfile").read_text()


def test_a_build_gains_no_device_and_no_file_of_roots(shared, daemon, home):
    bob, secret = daemon.serve(shared).bob, shared.home.parent / "roots"
    secret.write_text("only root may read this\n")
    secret.chmod(0o600)
    write(bob, "workspace/greedy/devices.tar", "")
    with tarfile.open(home / "workspace/greedy/devices.tar", "w") as archive:
        zero = tarfile.TarInfo("unpacked")
        zero.type, zero.mode, zero.devmajor, zero.devminor = tarfile.CHRTYPE, 0o666, 1, 5
        archive.addfile(zero, io.BytesIO())
    dockerfile = f"""FROM {PYTHON}
ADD devices.tar /
RUN mknod -m 666 /made c 1 5; head -c 1 /made /unpacked /stowaway | tr -cd '\\0' > /got; cat {secret} >> /got; true
RUN cat /proc/self/uid_map > /ids && cp /usr/bin/python3 /setuid && chmod 4755 /setuid
"""
    write(bob, "dockerfiles/greedy.Dockerfile", dockerfile)
    assert "mknod: /made: Operation not permitted" in bob("image", "update", "greedy").stderr
    read = "cat /got; for each in /made /unpacked /stowaway; do head -c 1 $each; done; cat /ids"
    as_root = f"/setuid -c 'print(open(\"{secret}\").read())'"
    seen = bob("run", "--image", "greedy", "--mount", f"{secret.parent}:{secret.parent}:ro", "--", "sh", "-c",
               f"{read}; {as_root}", status=1)  # fmt: skip
    assert f"Permission denied: '{secret}'" in seen.stderr
    own, others = (list(map(int, line.split())) for line in seen.stdout.splitlines())
    assert (own, others[1] > 2_000_000_000) == ([0, bob.user.pw_uid, 1], True)

    bob.execute("ln", "-s", secret, home / "workspace/greedy/link")
    for line in ("COPY link /got", f"COPY {'../' * 12}{secret} /got", "RUN --mount=source=link,target=/got cat /got"):
        write(bob, "dockerfiles/greedy.Dockerfile", f"FROM {BUSYBOX}\n{line}\nRUN cat /got\n")
        assert "only root" not in bob("image", "update", "greedy", status=1).stderr


def test_two_peoples_builds_share_no_id(shared, podman, home):
    podman.serve(shared)
    ranges = set()
    for person in (shared.bob, shared.carol):
        write(person, "dockerfiles/ids.Dockerfile", f"FROM {BUSYBOX}\nRUN cat /proc/self/uid_map > /ids\n")
        person("image", "update", "ids")
        ranges.add(int(inside(person, "ids", "cat /ids").split()[4]))
    assert max(ranges) - min(ranges) >= 65536


def test_a_builds_command_lines_do_not_give_away_the_id_of_its_base(shared, daemon, home):
    bob = daemon.serve(shared).bob
    lists = r"cat /proc/[0-9]*/cmdline | tr '\0' '\n' | grep -a '^--build-context' > /seen"
    write(bob, "dockerfiles/listed.Dockerfile", f"FROM {BUSYBOX}\nRUN {lists}\n")
    bob("image", "update", "listed")
    base = daemon.api.get(f"/images/{BUSYBOX}/json").json()["Id"].removeprefix("sha256:")
    seen = inside(bob, "listed", "cat /seen")
    assert BUSYBOX in seen
    assert base not in seen


def test_a_build_queues_is_charged_and_outlives_the_server(shared, podman, home):
    bob, gate = podman.serve(shared).bob, shared.bob.gate()
    shared("pool", "set", "local", "price.cpu=3600")
    shared("limits", "set", "--user", bob.name, "cpus=1")
    first = bob.submit(*gate.command())
    # The step waits for a process of the test's own to end.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as holder:
        waits = f"RUN echo begun$((1 + 1)); while [ -e /proc/{holder.pid} ]; do sleep 0.1; done; echo done > /made"
        write(bob, "dockerfiles/patient.Dockerfile", f"FROM {BUSYBOX}\n{waits}\n")
        with bob.start("image", "update", "patient") as command:
            assert f"The build is run {first + 1}, and is waiting." in command.stderr.readline()
            command.kill()
        gate.open()
        until(lambda: "begun2" in bob.logs(first + 1))
        write(bob, "dockerfiles/patient.Dockerfile", f"FROM {BUSYBOX}\n")
        assert f"rota cancel {first + 1}" in bob("image", "update", "patient", status=3).stderr
        shared.kill_server()
    until(lambda: '"cause":"exited"' in (shared.home / f"spool/{first + 1}.1/status").read_text().replace(" ", ""))
    shared("server", "start")
    build = bob.finish(first + 1)
    assert (build["name"], build["state"], build["cost"] > 0) == ("build-patient", "completed", True)
    assert inside(bob, "patient", "cat /made") == "done\n"
    assert "rota image update patient" in bob("requeue", first + 1, status=3).stderr


def test_a_bad_dockerfile_and_a_failed_pull_give_their_own_words_and_leave_the_image(shared, daemon, home):
    bob = daemon.serve(shared).bob
    write(bob, "dockerfiles/kept.Dockerfile", f"FROM {daemon.publish('base')}\nRUN echo good > /made\n")
    built = bob.json("image", "update", "kept")
    for dockerfile, words in [
        (f"FROM {BUSYBOX}\npip install numpy\n", 'Unknown instruction: "PIP"'),
        (f"FROM {BUSYBOX}\nCOPY absent /\n", "no such file or directory"),
        ("FROM localhost:5000/absent\n", "localhost:5000/absent:latest cannot be pulled: "),
    ]:
        write(bob, "dockerfiles/kept.Dockerfile", dockerfile)
        assert words in bob("image", "update", "kept", status=1).stderr
    assert bob.json("image", "list") == [built]
    assert inside(bob, "kept", "cat /made") == "good\n"


def test_images_and_caches_count_as_storage_until_they_are_removed(shared, podman, home):
    def used():
        return bob.json("storage")[0]["images"]["bytes"]

    bob = podman.serve(shared).bob
    write(bob, "dockerfiles/large.Dockerfile", f"FROM {BUSYBOX}\nRUN head -c {8 * MIB} /dev/urandom > /large\n")
    size = bob.json("image", "update", "large")["size"]
    assert size > 8 * MIB
    until(lambda: used() > size + 8 * MIB)
    shared("limits", "set", "--user", bob.name, f"storage={size // MIB + 4}M")
    assert "rota image prune" in bob("submit", "--", "true", status=3).stderr
    shared.carol("image", "prune", "--user", bob.name, status=5)
    bob("image", "prune")
    until(lambda: used() == size)
    assert inside(bob, "large", "wc -c < /large") == f"{8 * MIB}\n"
    until(lambda: not podman.containers(shared))
    bob("image", "delete", "large")
    until(lambda: used() == 0)


def test_a_replaced_build_and_an_unused_cache_are_pruned(lab, daemon):
    before = daemon.images()
    with rota.Client(home=daemon.serve(lab).home) as client:
        for text in ("one", "two"):
            dockerfile = f"FROM {BUSYBOX}\nRUN echo {text} > /made\n"
            assert client.wait(client.build_image("mine", dockerfile)).state == "completed"
        assert client.build_image("mine", dockerfile) is None
        assert [image.name for image in client.images()] == ["mine"]
    until(lambda: len(daemon.images() - before) == 1)

    (cache,) = Path(lab.home, "builds").iterdir()
    os.utime(cache / "lock", (time.time() - 8 * 86400,) * 2)
    lab("server", "restart")
    until(lambda: not any(cache.parent.iterdir()))
    assert inside(lab, "mine", "cat /made") == "two\n"


def test_without_buildah_a_build_and_doctor_name_the_package(lab, podman):
    podman.serve(lab, "trust_builds = true")  # as the last release's config.toml may have
    assert [each["status"] for each in lab.json("doctor", status=None) if each["name"] == "Builds"] == ["ok"]
    lab("server", "stop")
    lab.env |= {"HOME": str(lab.folder), "PATH": str(Path(lab.program).parent)}
    assert "install the package buildah" in lab("image", "create", "mine", "--base", BUSYBOX, status=3).stderr
    assert "install the package buildah" in lab("doctor", status=None).stdout


def test_an_image_that_the_last_release_built_runs_and_is_a_base(released, podman):
    bob = podman.serve(released).bob
    write(bob, "dockerfiles/old.Dockerfile", f"FROM {BUSYBOX}\nRUN echo old > /made\n")
    bob("image", "update", "old")
    released.upgrade()
    bob = released.bob
    assert inside(bob, "old", "cat /made") == "old\n"
    write(bob, "dockerfiles/old.Dockerfile", "FROM old\nRUN echo new >> /made\n")
    bob("image", "update", "old")
    assert inside(bob, "old", "cat /made") == "old\nnew\n"
    bob.execute("sh", "-c", "rm -r ~/dockerfiles")


def test_an_image_for_another_platform_is_refused_and_not_swapped_for_this_ones(lab, podman):
    with rota.Client(home=podman.serve(lab).home) as client:
        build = client.wait(client.build_image("foreign", f"FROM --platform=linux/s390x {BUSYBOX}\n"))
    assert build.state == "failed", lab.logs(build.id)
