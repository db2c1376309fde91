"""Names and arguments are never run by a shell or obeyed by the terminal."""

import sys


def test_names_and_arguments_stay_text(lab):
    name = "$(touch pwned); '--\" <b>é"
    run = lab.submit(
        "--name", name, "--", sys.executable, "-c", "import sys; print(ascii(sys.argv[1:]))", b"\xff", "\x1b[2J"
    )
    assert lab.finish(run)["name"] == name
    assert lab.logs(run) == "['\\udcff', '\\x1b[2J']\n"
    assert "\x1b" not in lab("show", run).stdout
    assert not (lab.folder / "pwned").exists()


def test_a_name_that_the_terminal_cannot_show_is_escaped(lab):
    lab.submit("--hold", "--name", "模型", "--", "true")
    for command in (["ls"], ["squeue", "-o", "%j"], ["sacct", "-P"]):
        assert r"\u6a21\u578b" in lab(*command, env={"PYTHONIOENCODING": "cp1252"}).stdout
