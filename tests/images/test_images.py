"""Building images, whose they are, and the project that is made of one."""

import shutil
import zipfile
from pathlib import Path

import pytest

from tests.support.containers import BUSYBOX, PYTHON
from tests.support.lab import until
from tests.support.terminal import Terminal


@pytest.fixture
def home(shared):
    """Bob's. The accounts outlast a test, so what it left there is cleared away."""
    yield Path(shared.bob.user.pw_dir)
    for person in (shared.alice, shared.bob, shared.carol):
        for name in ("dockerfiles", "workspace", ".local"):
            shutil.rmtree(Path(person.user.pw_dir, name), ignore_errors=True)


def write(person, path, text):
    person.execute("sh", "-c", 'mkdir -p "$(dirname ~/"$1")"; cat > ~/"$1"', "sh", path, stdin=text)


def test_an_image_is_built_updated_and_deleted_and_is_its_owners_alone(shared, daemon, home):
    bob, carol, before = daemon.serve(shared).bob, shared.carol, daemon.images()
    bob("image", "create", "thesis", "--base", BUSYBOX, "--no-build")
    dockerfile = home / "dockerfiles" / "thesis.Dockerfile"
    written = dockerfile.read_text()
    write(bob, "workspace/thesis/notes/a b.txt", "copied\n")
    stages = f"FROM {BUSYBOX} AS first\nRUN echo hello from the build && echo one > /made\n"
    dockerfile.write_text(f"{stages}{written}COPY --from=first /made /\nCOPY notes /notes\n", newline="\r\n")
    assert "hello from the build\n" in bob("image", "create", "thesis").stderr
    job = ("run", "--image", "Thesis", "--", "cat", "/made", "/notes/a b.txt")
    assert bob(*job).stdout == "one\ncopied\n"
    assert "`rota image update thesis`" in bob("image", "create", "thesis", status=3).stderr
    assert "says something else" in bob("image", "create", "thesis", "--framework", "jax", status=3).stderr

    working = dockerfile.read_text().replace("one", "two")
    dockerfile.write_text(working + "RUN exit 7\n")
    assert f"Edit {dockerfile}" in bob("image", "update", "thesis", status=1).stderr
    assert bob(*job).stdout == "one\ncopied\n"
    dockerfile.write_text(working)
    built = bob.json("image", "update", "thesis")
    assert bob(*job).stdout == "two\ncopied\n"
    assert bob.json("image", "update", "thesis") == built
    assert bob.json("image", "list") == shared.alice.json("image", "list", "--all") == [built]

    until(lambda: len(daemon.images() - before) == 1)
    (tag,) = daemon.images() - before
    assert carol.json("image", "list", "--all") == []
    assert "someone's own image" in carol("run", "--image", tag, "--", "true", status=None).stderr
    write(carol, "dockerfiles/copy.Dockerfile", f"FROM {BUSYBOX}\nCOPY --from={tag} /made /\n")
    assert "someone's own image" in carol("image", "update", "copy", status=1).stderr
    carol("image", "delete", "thesis", status=4)
    carol("image", "delete", "thesis", "--user", bob.name, status=5)
    bob("image", "delete", "busybox", status=4)

    waiting = bob.submit("--hold", "--image", "thesis", "--", "true")
    assert str(waiting) in bob("image", "delete", "thesis", status=3).stderr
    bob("cancel", waiting)
    until(lambda: not daemon.containers(shared))
    bob("image", "delete", "thesis")
    assert daemon.images() == before
    assert dockerfile.exists()


def test_a_personal_server_builds_for_its_owners_rootless_podman(rootless_podman, rootless):
    rootless_podman.serve(rootless).env["HOME"] = str(rootless.folder)
    write(rootless, "dockerfiles/mine.Dockerfile", f"FROM {BUSYBOX}\nRUN id -u > /made\n")
    rootless("image", "update", "mine")
    assert rootless("run", "--image", "mine", "--", "cat", "/made").stdout == "0\n"
    rootless("image", "prune")
    assert not any((rootless.home / "builds").iterdir())


def test_a_teams_image_serves_its_members_and_a_build_keeps_to_its_owners_limits(shared, podman, home):
    bob, carol, before = podman.serve(shared).bob, shared.carol, podman.images()
    shared("team", "add", "vision")
    bob("image", "create", "common", "--base", BUSYBOX, "--team", "vision", status=5)
    for person in (bob, carol):
        shared("user", "set", person.name, "--team", "vision")
    bob("image", "create", "common", "--team", "vision")
    carol("image", "create", "mine", "--base", "common")
    assert carol("run", "--image", "mine", "--", "sh", "-c", "echo $IMAGE").stdout == "busybox\n"

    shared("limits", "set", "--user", bob.name, "memory=384M")
    write(bob, "dockerfiles/big.Dockerfile", f"FROM {PYTHON}\nRUN python3 -c \"b'x' * 2**29\"\n")
    assert "memory" in bob("image", "update", "big", status=1).stderr.partition("big was not built")[2]
    shared("limits", "set", "--user", bob.name, "max_runtime=1s")
    write(bob, "dockerfiles/slow.Dockerfile", f"FROM {BUSYBOX}\nRUN sleep 100\n")
    assert "time limit" in bob("image", "update", "slow", status=1).stderr

    until(lambda: not podman.containers(shared))
    carol("image", "delete", "mine")
    carol("image", "delete", "common")
    assert podman.images() == before


def test_a_project_keeps_its_workspace_home_and_packages_in_a_home_that_root_cannot_read(shared, podman, home):
    data = shared.home.parent / "datasets"
    data.mkdir(mode=0o755)
    (data / "cats").write_text("many\n")
    bob = podman.serve(shared, f'mounts = ["{data}:/datasets:ro"]').bob
    shared("server", "stop")
    squashed = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    shared.execute(*squashed, "ls", home, status=2)
    shared.execute(*squashed, shared.program, "server", "start")

    def inside(script):
        return bob("exec", "thesis", "--", "sh", "-c", script).stdout

    bob("project", "init", "thesis", "--base", PYTHON)
    folder, dockerfile = home / "workspace" / "thesis", home / "dockerfiles" / "thesis.Dockerfile"
    assert {".git", "README.md", "data"} <= {each.name for each in folder.iterdir()}
    with zipfile.ZipFile(folder / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print(__file__)")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    dockerfile.write_text(dockerfile.read_text() + "COPY *.whl /wheels/\nENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels\n")

    bob("project", "launch", "thesis", "--gpus", 1)
    inside("pip install tiny && echo kept > /workspace/result && echo lost > /tmp/scratch")
    assert (folder / "result").read_text() == "kept\n"
    assert inside("cat /datasets/cats; python -m tiny").startswith(f"many\n{home}/.local/")
    terminal = Terminal(bob, "exec", "thesis", "--", "sh", "-c", "tty; id -un")
    terminal.expect(f"/dev/console\r\n{bob.name}")
    terminal.process.wait()
    bob("container", "stop", "thesis")
    bob("container", "start", "thesis")
    assert inside("cat /tmp/scratch") == "lost\n"

    assert "tiny==1.0" in bob("retire", "thesis", "--save-packages").stderr
    assert dockerfile.read_text().endswith("pip install --no-cache-dir tiny==1.0\n")
    until(lambda: not podman.containers(shared))
    bob("deploy", "thesis")
    assert inside("cat /workspace/result /tmp/scratch; python -s -m tiny").startswith("kept\n/usr/")
    assert "tiny" not in bob("retire", "thesis").stderr
    until(lambda: not podman.containers(shared))
    bob("image", "delete", "thesis")


def test_the_wizard_asks_only_at_a_terminal_and_changes_nothing_that_is_there(lab):
    lab.env["HOME"] = str(lab.folder)
    terminal = Terminal(lab, "project", "init")
    for question, answer in [
        ("name", "thesis"),
        ("Framework", "nonsense"),
        ("Framework", "J"),
        ("Use", ""),
        ("pip", "timm"),
    ]:
        terminal.expect(question)
        terminal.type(f"{answer}\n")
    assert terminal.process.wait() == 0
    written = (lab.folder / "dockerfiles" / "thesis.Dockerfile").read_text()
    assert all(word in written for word in ("jax[cuda12]", "pandas", "timm"))

    (readme := lab.folder / "workspace" / "thesis" / "README.md").write_text("mine")
    lab("project", "init", "thesis")
    assert (readme.read_text(), (lab.folder / "dockerfiles" / "thesis.Dockerfile").read_text()) == ("mine", written)
    lab("project", "init", "quiet", "--no-git")
    assert "pytorch" in (lab.folder / "dockerfiles" / "quiet.Dockerfile").read_text()
    lab("project", "init", status=2)
    lab("project", "init", "../out", status=2)
    assert "neither Podman nor Docker" in lab("project", "launch", "thesis", status=3).stderr
    assert "`rota project init other`" in lab("project", "launch", "other", status=4).stderr
