"""--mount, for plain processes."""

import os

import pytest

from rota.model.errors import BadInput
from rota.model.storage.mounts import Mount, MountKind, distinct


@pytest.mark.parametrize(
    ("kind", "typed", "meant"),
    [
        ("path", " /srv//data/:/data/./sets/:RO ", "/srv/data:/data/sets:ro"),
        ("path", "/my files:/in here:rw", "/my files:/in here"),
        ("volume", "cache:/cache", "cache:/cache"),
        ("bucket", "sets/2024/:/data", "sets/2024:/data"),
        ("bucket", "results:exp7/:/out:ro", "results/exp7:/out:ro"),
    ],
)
def test_a_mount_is_read_as_it_was_meant(kind, typed, meant):
    assert str(Mount.parse(MountKind(kind), typed)) == meant


@pytest.mark.parametrize(
    ("kind", "typed", "cause"),
    [
        ("path", "/data", "is not HOST:PATH"),
        ("path", "/a:/b:z", "is not HOST:PATH"),
        ("path", "/a:b", "absolute"),
        ("path", "/a:/", "Nothing can be mounted"),
        ("path", "/a://proc/self", "Nothing can be mounted"),
        ("path", "/a:/b/../proc", "cannot have"),
        ("path", "/a\n/b:/c", "cannot have"),
        ("path", "/a:/" + "b" * 2000, "longer than"),
        ("volume", "../other:/b", "not the name of a volume"),
        ("volume", "a/b:/b", "not the name of a volume"),
        ("bucket", "a/../b:/b", "cannot have"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_mount_is_refused_with_its_cause(kind, typed, cause):
    with pytest.raises(BadInput, match=cause):
        Mount.parse(MountKind(kind), typed)


def test_two_mounts_cannot_share_a_place():
    first, second = (Mount.parse(MountKind.PATH, text) for text in ("/a:/data", "/b:/data/"))
    assert distinct([first, first]) == (first,)
    with pytest.raises(BadInput, match="cannot both be at /data"):
        distinct([first, second])


def sees_its_mounts(user):
    user.execute("sh", "-c", "mkdir in out; echo given > in/file")
    script = """
        cat /rota-in/deep/file /usr/rota-file; srun cat /rota-in/deep/file
        echo made > out/inner/made
        for path in /rota-in/deep/new /rota-in/new /usr/new /new; do touch $path 2> /dev/null && echo wrote $path; done
        grep NoNewPrivs /proc/self/status
    """
    mounts = ["in:/rota-in/deep:ro", "in/file:/usr/rota-file", f"out:{user.folder}/out/inner"]
    result = user("run", *(f"--mount={each}" for each in mounts), "--", "sh", "-c", script)
    assert result.stdout.split() == ["given", "given", "given", "NoNewPrivs:", "1"]
    assert (user.folder / "out/made").stat().st_uid == user.user.pw_uid
    assert not any(map(os.path.lexists, ("/rota-in", "/usr/rota-file")))


def test_a_job_of_a_server_without_root_sees_its_mounts(rootless):
    sees_its_mounts(rootless)


def test_a_job_of_a_root_server_sees_its_mounts_and_only_what_its_owner_could_read(shared):
    bob, carol = shared.bob, shared.carol
    sees_its_mounts(bob)
    carol.execute("ln", "-s", bob.folder / "in", "link")
    for source in (bob.folder, bob.folder / "in", "link"):
        refusal = carol("run", f"--mount={source}:/rota-in", "--", "cat", "/rota-in/file", status=125)
        assert "cannot be opened, to mount it at /rota-in: Permission denied" in refusal.stderr
    assert "No such file" in carol("run", "--mount=absent:/rota-in", "--", "true", status=125).stderr
