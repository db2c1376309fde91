"""What is read from a Dockerfile, and what is written in one."""

import pytest

from rota.cli.commands import images
from rota.engines.local.containers.daemon import usual_sockets
from rota.model.errors import BadInput
from rota.model.storage.images import registry_reference
from rota.server.features.images.dockerfiles import read_dockerfile

CLEAN = "FROM python:3.12\nRUN pip install     numpy\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# syntax=example.org/frontend\n\n  from\xa0python:3.12  \n\trun pip install     numpy",
        "FROM python:3.12\nRUN pip install \\  \n  # a comment\n\n    numpy\n",
    ],
)
def test_a_dockerfile_as_people_save_it_reads_like_a_clean_one(text):
    assert read_dockerfile(text) == read_dockerfile(CLEAN)


def test_every_image_that_a_dockerfile_names_is_picked_out():
    text = """
        ARG VERSION="3.12"
        FROM python:${VERSION} AS Tools
        FROM tools
        COPY --chown=1:1 --from=TOOLS /a /a
        COPY --from=0 /b /b
        COPY --from=1 /c /c
        COPY --from=busybox /d /d
    """
    assert read_dockerfile(text)[1:] == (
        ("FROM ", "python:3.12", " AS stage0"),
        ("FROM stage0 AS stage1", "", ""),
        ("COPY --from=stage0 --chown=1:1 /a /a", "", ""),
        ("COPY --from=stage0 /b /b", "", ""),
        ("COPY --from=", "1", " /c /c"),
        ("COPY --from=", "busybox", " /d /d"),
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("RUN --mount=type=bind,from=other,target=/x true", "line 2: RUN '--mount' is not supported"),
        ("RUN --network=host true", "'--network' is not supported"),
        ('COPY --from="$OTHER" /a /a', "'--from' is not supported in this form"),
        ("ONBUILD COPY --from=other /a /a", "'ONBUILD' is not an instruction"),
        ("ADD http://127.0.0.1:1/file /a", "RUN curl"),
        ("RUN cat <<END", "here-documents"),
        ("pip install numpy", "'pip' is not an instruction"),
        ("RUN true \\\\", "stray backslash"),
        ("RUN " + "x" * 60_000, "longer than the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_what_would_use_the_daemons_powers_or_is_a_slip_is_refused(line, words):
    with pytest.raises(BadInput, match=words):
        read_dockerfile(f"FROM python\n{line}\n")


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
    *_, last = instructions = read_dockerfile(images.compose("thesis", framework, "vision", packages))
    assert registry_reference(instructions[0].image)
    assert last.head == "RUN python3 -m pip install --no-cache-dir timm 'numpy>=1.2,<2' 'ray[a,b]' 'x;reboot'"


def test_a_variable_that_names_a_daemon_is_the_only_place_to_look():
    assert usual_sockets({"DOCKER_HOST": "unix:///here"}) == ("/here",)
    assert usual_sockets({"CONTAINER_HOST": "none", "DOCKER_HOST": "unix:///here"}) == ()
