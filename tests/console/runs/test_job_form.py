"""The job form takes what people type, and submits an earlier job again with only what they edit."""

import pwd
from datetime import datetime, timedelta, timezone

import pytest
from playwright.sync_api import expect

from rota.model.errors import BadInput
from rota.server.runs.submit.pages import parse_variables
from tests.support.console import ConsoleClient, link_for, signed_in

SCRIPT = '#!/bin/sh\n#SBATCH --time 30\n#SBATCH --mem 1G\necho "first $1 $KEPT $ADDED $(pwd)"\n'


def test_variables_are_read_as_a_shell_or_an_env_file_has_them():
    typed = 'export B=2 C="a b" # two\n\n# a comment\nD = x=y #z\nE=\'$q\'\nJSON={"a": "b"}\nexport F=\'$x\''
    assert parse_variables(typed) == {"B": "2", "C": "a b", "D": "x=y #z", "E": "$q", "JSON": '{"a": "b"}', "F": "$x"}


@pytest.mark.parametrize("line", ["set B=2", "B", "export B", "=2", 'export B="2', "export PATH=$HOME/bin"])
def test_a_line_that_would_not_set_what_it_seems_to_is_refused(line):
    with pytest.raises(BadInput):
        parse_variables(line)


def test_variables_of_any_size_are_read_or_refused_without_holding_the_server_up():
    assert parse_variables(f'export A="{" #" * 60_000}"') == {"A": " #" * 60_000}
    with pytest.raises(BadInput, match="at most 131,072 characters"):
        parse_variables("export A=1\n" * 90_000)


def test_a_folder_may_start_from_home_and_a_variable_with_export(shared):
    bob, home = shared.bob, pwd.getpwnam(shared.bob.name).pw_dir
    bob.execute("mkdir", "-p", f"{home}/proj")
    ConsoleClient.of(bob).do("/new/job", {"script": "echo $B $PWD", "variables": "export B=2", "folder": "~/proj"})
    bob.finish(1000)
    assert bob.logs(1000).endswith(f"2 {home}/proj\n")


def test_the_form_warns_of_what_the_command_warns_of(lab):
    script = "#!/bin/sh\n#SBATCH --mail-type END\n#SBATCH --mail-user ann@example.org\n#SBATCH --nice=5\ntrue\n"
    warnings = [line for line in lab("submit", "-", stdin=script).stderr.splitlines() if "ignored" in line]
    page = ConsoleClient.of(lab).do("/new/job", {"script": script})
    assert page.count("ignored") == len(warnings) > 1


def test_the_estimate_allows_for_what_a_script_waits_for(lab):
    held, console = lab.submit("--hold", "--", "true"), ConsoleClient.of(lab)
    starts = {"--begin now+2hours": "in 2h", "--hold": "No estimate", f"-d afterok:{held}": "No estimate"}
    for line, start in starts.items():
        assert start in console.send_form("/new/job/estimate", {"script": f"#SBATCH {line}\ntrue"}).text


def test_a_form_that_is_edited_after_a_lost_answer_makes_a_new_job_and_names_the_old(browser, lab):
    def lose(route):
        route.fetch()
        route.abort()

    with signed_in(browser, link_for(lab), timezone_id="Asia/Kathmandu") as page:
        page.goto("/new/job")
        page.get_by_label("Command or script").fill("#SBATCH --begin 16:00\necho first")
        page.route("**/new/job", lose, times=1)
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_text("may have been done already")).to_be_visible()
        page.get_by_label("Command or script").fill("echo second")
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_text("Run 1001 is submitted")).to_be_visible()
        expect(page.get_by_text("it had made run 1000")).to_be_visible()
        expect(page.get_by_role("region", name="The run's output")).to_contain_text("second")
    begin = datetime.fromisoformat(lab.show(1000)["begin"])
    assert f"{begin.astimezone(timezone(timedelta(minutes=345))):%H:%M}" == "16:00"


def test_a_script_is_seen_edited_and_run_again_with_all_that_was_left_alone(browser, lab):
    (lab.folder / "job.sh").write_text(SCRIPT)
    options = ("--gpus", "a100:2", "--cpus", "1.5", "--preemptible", "--name", "mine")
    first = lab.finish(lab.submit(*options, "job.sh", "an argument", env={"KEPT": "inherited"}))
    with signed_in(browser, link_for(lab)) as page:
        page.goto("/runs/1000")
        expect(page.get_by_role("region", name="The run's script")).to_have_text(SCRIPT)
        page.get_by_role("link", name="Edit and run again").click()
        expect(page.get_by_label("Arguments")).to_have_value("'an argument'")
        page.get_by_label("Command or script").fill(SCRIPT.replace("first", "second").replace("30", "45"))
        page.get_by_label("Variables").fill("ADDED=new")
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_text("Run 1001 is submitted")).to_be_visible()
    second = lab.finish(1001)
    assert lab.logs(1001) == f"second an argument inherited new {lab.folder}\n"
    same = ("name", "gpus", "gpu_model", "cpus", "memory", "preemptible", "script", "folder")
    assert [second[name] for name in (*same, "time")] == [*(first[name] for name in same), 2700]


def test_a_command_runs_again_as_it_was_or_once_edited_as_a_script_and_only_for_its_owner(shared):
    bob, console = shared.bob, ConsoleClient.of(shared.bob)
    bob.finish(bob.submit("--array", "3-5", "--", "printenv", "KEPT", env={"KEPT": "it's"}))
    console.do("/new/job", {"like": "1000_4", "script": "printenv KEPT", "memory": "1G"})
    same = bob.finish(1004)
    assert (same["command"], same["array"], same["memory"]) == (["printenv", "KEPT"], "4", 1 << 30)
    console.do("/new/job", {"like": "1000", "script": "echo $KEPT $#", "array": ""})
    bob.finish(1006)
    assert (bob.logs("1004_4"), bob.logs(1006)) == ("it's\n", "it's 0\n")
    assert ConsoleClient.of(shared.alice).get("/new/job?like=1000").status_code == 403
    assert "echo $KEPT" not in ConsoleClient.of(shared.carol).read("/runs/1006")


def test_editing_one_sbatch_line_keeps_the_options_that_sbatch_was_given(lab):
    script = "#!/bin/sh\n#SBATCH --ntasks 2\ntrue\n"
    lab("sbatch", "--cpus-per-task=2", "--output=own.log", stdin=script)
    ConsoleClient.of(lab).do("/new/job", {"like": "1000", "script": script.replace("2", "3")})
    run = lab.show(1001)
    assert (run["tasks"]["count"], run["tasks"]["cpus"], run["redirects"]["stdout"]) == (3, 2, "own.log")
