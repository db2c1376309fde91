"""What is read from a Dockerfile, and what is written in one."""

import pytest

from rota.cli.commands import images
from rota.client.images import context_entries
from rota.engines.local.containers.daemon import usual_sockets
from rota.model.errors import BadInput
from rota.model.storage.dockerfiles import needs_of
from rota.model.storage.images import registry_reference


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffFROM python:3.12\r\nCOPY a \\\r\n /b\r\n",
        "# syntax=example.org/frontend\n\n  from python:3.12  \n\tcopy --chown=1:1 a /b",
        'FROM python:3.12\nCOPY \\  \n  # a comment\n\n ["a", "/b"]\n',
    ],
)
def test_a_dockerfile_as_people_save_it_reads_like_a_clean_one(text):
    assert needs_of(text) == ({"python:3.12": "python:3.12"}, ["a"])


def test_every_image_that_a_dockerfile_names_is_picked_out():
    text = """
        ARG VERSION="3.12" KIND
        FROM --platform=linux/amd64 python:${VERSION}-${KIND:-slim} AS Tools
        FROM tools
        COPY --chown=1:1 --from=TOOLS /a /a
        COPY --from=0 /b /b
        COPY --from=busybox /d /d
        RUN --mount=type=bind,from=uv,target=/uv sqlite3 <<-'END'
            SELECT *
            FROM results
        END
        FROM scratch
    """
    assert list(needs_of(text).images.values()) == ["python:3.12-slim", "busybox", "uv"]
    assert needs_of(text, ["VERSION=3.14"]).images["python:${VERSION}-${KIND:-slim}"] == "python:3.14-slim"


@pytest.mark.parametrize(
    ("line", "ignored", "sent"),
    [
        ("COPY *.txt /", "", "a.txt"),
        ("COPY ./src/ /", "", "src/a.py src/deep/b.log"),
        ("COPY src/$NAME.py /", "", "src/a.py src/deep/b.log"),
        ("COPY link /", "", "a.txt link"),
        ("ADD https://example.org/a.txt /", "", ""),
        ("RUN --mount=type=bind,source=data,target=/d true", "", "data/big data/small"),
        ("RUN --mount=type=cache,target=/d true", "", ""),
        ("COPY . /", "data\n**/*.log\n# a.txt\nlink", "a.txt src/a.py"),
        ("COPY . /", "*\n!data/small", "data/small"),
        ("COPY src /", "*.py\ndeep", "src/a.py src/deep/b.log"),
    ],
)
def test_only_what_is_copied_and_not_ignored_is_sent(tmp_path, line, ignored, sent):
    for name in ("a.txt", "src/a.py", "src/deep/b.log", "data/big", "data/small"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("a.txt")
    (tmp_path / ".dockerignore").write_text(ignored)
    names = {entry.name for entry in context_entries(f"FROM a\n{line}\n", tmp_path) if not entry.is_folder}
    assert sorted(names - {".dockerignore"}) == sent.split()


@pytest.mark.parametrize(
    "name", ["dir:/root", "oci-archive:file", "sha256:abc", "built:00", "/image.sif", "a/../b", "A"]
)
def test_only_a_registrys_images_can_be_named(name):
    with pytest.raises(BadInput, match="nor one in a registry"):
        registry_reference(name)


def test_a_reference_is_parted_from_its_tag():
    assert registry_reference("localhost:5000/a/b") == ("localhost:5000/a/b", "latest")
    assert registry_reference("docker://nvcr.io/nvidia/pytorch:24.10-py3") == ("nvcr.io/nvidia/pytorch", "24.10-py3")


@pytest.mark.parametrize("framework", images.FRAMEWORKS)
def test_each_frameworks_dockerfile_can_be_read_and_keeps_packages_as_words(framework):
    packages = images.split_packages(["timm, numpy >= 1.2,<2 ray[a, b]", "x;reboot"])
    dockerfile = images.compose("thesis", framework, "vision", packages)
    assert registry_reference(*needs_of(dockerfile).images)
    assert dockerfile.endswith("RUN python3 -m pip install --no-cache-dir timm 'numpy>=1.2,<2' 'ray[a,b]' 'x;reboot'\n")


@pytest.mark.parametrize(
    ("framework", "written"),
    [
        ("pytorch", "pytorch/pytorch:2.15.0-cuda13.2-cudnn9-runtime"),
        ("PyTorch:2.11", "pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime"),
        ("pytorch==2.5.1", "pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime"),
        ("tensorflow:2.18", "tensorflow/tensorflow:2.18.0-gpu"),
        ("python:3.12", "python:3.12-slim"),
        ("jax:0.8.0", "jax[cuda12]==0.8.0"),
    ],
)
def test_a_framework_takes_a_version(lab, framework, written):
    lab("image", "create", "a", "--framework", framework, "--no-build", env={"HOME": lab.folder})
    assert written in (lab.folder / "dockerfiles" / "a.Dockerfile").read_text()


@pytest.mark.parametrize("package", ["--allow-unauthenticated", "a;reboot", "a\nRUN b"])
def test_only_a_packages_name_reaches_apt(package):
    with pytest.raises(BadInput, match="not a system package"):
        images.apt_line([package])


def test_a_variable_that_names_a_daemon_is_the_only_place_to_look():
    assert usual_sockets({"DOCKER_HOST": "unix:///here"}) == ("/here",)
    assert usual_sockets({"CONTAINER_HOST": "none", "DOCKER_HOST": "unix:///here"}) == ()
