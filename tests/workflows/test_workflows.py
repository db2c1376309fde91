"""Workflows on a real server."""

import time

from tests.support.lab import alive, until
from tests.workflows.samples import runs, states, step, workflow


def apply(caller, text, **options):
    return caller("apply", "-f", "-", stdin=text, **options)


def test_a_failure_skips_what_depends_on_it_and_a_rerun_starts_from_there(lab):
    def flow(last="echo d"):
        note = f">> {lab.folder}/ran"
        return workflow(
            step("d", f"{last} {note}", ["b", "c"]),
            step("a", f"echo a {note}"),
            step("b", f"echo b {note}; test -e {lab.folder}/fixed; true", ["a"], retries=1),
            step("c", f'echo "$WORD" {note}', ["a"], envs={"WORD": "c"}),
        )

    def ran():
        return "".join(sorted((lab.folder / "ran").read_text().split()))

    apply(lab, flow())
    failed = lab.json("workflow", "wait", "flow", status=1)
    assert (states(failed), ran()) == ({"a": "completed", "b": "failed", "c": "completed", "d": "skipped"}, "abbc")
    assert f"`rota logs {runs(failed)['b']}`" in lab("workflow", "wait", "flow", status=1).stderr
    assert "Execution 1: 2 completed, 1 failed, 1 skipped." in lab("get").stdout
    shown = lab("get", "-n", "flow").stdout
    assert f"#   b  failed     run {runs(failed)['b']}: Exited with status 1." in shown
    assert "flow: unchanged" in apply(lab, shown).stdout

    (lab.folder / "fixed").touch()
    again = lab.json("workflow", "rerun", "flow", "--wait")
    assert (again["number"], again["state"], ran()) == (2, "completed", "abbbcd")
    assert runs(again)["a"] == runs(failed)["a"]
    assert "Every step" in lab("workflow", "rerun", "flow", status=3).stderr

    apply(lab, flow(last="echo e"))
    lab("workflow", "wait", "flow")
    assert ran() == "abbbcde"
    assert [each["cause"] for each in lab.json("workflow", "history", "flow")] == ["apply", "rerun", "apply"]


def test_requeueing_failed_steps_runs_the_steps_that_were_skipped_for_them(lab):
    fixed = f"test -e {lab.folder}/fixed"
    after = step("c", "true", ["a"]), step("d", "true", ["c", "b"]), step("e", "true", ["d"])
    apply(lab, workflow(step("a", fixed), step("b", fixed), *after))
    ids = runs(lab.json("workflow", "wait", "flow", status=1))
    (lab.folder / "fixed").touch()

    lab("requeue", ids["a"])
    partly = states(lab.json("workflow", "wait", "flow", status=1))
    assert partly == {"a": "completed", "b": "failed", "c": "completed", "d": "skipped", "e": "skipped"}
    lab("requeue", ids["b"])
    done = lab.json("workflow", "wait", "flow")
    assert (done["number"], done["state"], runs(done)) == (1, "completed", ids)


def test_a_workflow_is_its_owners_and_runs_as_them_within_their_limits(shared):
    admin, bob, carol = shared.alice, shared.bob, shared.carol
    admin("limits", "set", "--user", bob.name, "gpueq=1")
    apply(admin, "{name: small, version: v1, type: compute, compute: {purpose: runnable}}")
    first = step("who", "id -un", compute="small")
    for spec, status, cause in [
        ({"resources": {"requests": {"gpu": 2}}}, 3, "the limit is 1"),
        ({"compute": "nowhere"}, 2, "There is no compute 'nowhere'"),
        ({"compute": "query-default"}, 2, "is for queries"),
    ]:
        refusal = apply(bob, workflow(first, step("bad", "true", **spec)), status=status).stderr
        assert cause in refusal
        assert "stdin, line 2" in refusal
    assert (bob.json("ls", "--all"), bob.json("get", "-t", "workflow")) == ([], [])

    apply(bob, text := workflow(first, step("stay", "sleep 1000", ["who"])))
    made = {part["name"]: part["run"] for part in bob.json("get", "-n", "flow")[0]["status"]["parts"]}
    bob.reach(made["stay"], "running")
    assert bob.logs(made["who"]) == f"{bob.name}\n"

    assert carol.json("get", "-t", "workflow") == []
    assert "Choose another name" in apply(carol, text, status=5).stderr
    carol("delete", "-t", "workflow", "-n", "flow", status=5)
    assert "unchanged" in apply(admin, text).stdout
    apply(admin, text.replace("sleep", "rest"), status=5)
    assert "in use by workflow flow" in admin("delete", "-t", "compute", "-n", "small", status=3).stderr

    admin("delete", "-t", "workflow", "-n", "flow")
    assert bob.finish(made["stay"])["state"] == "cancelled"
    apply(carol, workflow(first))
    assert carol.json("workflow", "wait", "flow")["number"] == 1


def test_a_personal_server_stays_for_a_schedule_and_the_template_runs(lab):
    lab.configure(lab.home.joinpath("config.toml").read_text() + 'idle_exit = "1s"\n')
    assert "Next at" in apply(lab, lab("template", "workflow").stdout).stderr
    nightly = workflow(step("only", "true", secrets=["NOPE"]), schedule={"cron": "@yearly"})
    assert "Step only: It could not start now. You have no secret NOPE" in apply(lab, nightly).stderr
    lab("delete", "-t", "workflow", "-n", "flow")
    pid = lab.pid
    assert lab.logs(runs(lab.json("workflow", "start", "features", "--wait"))["count"]) == "100 lines\n"
    time.sleep(2.5)
    assert alive(pid)
    lab("delete", "-t", "workflow", "-n", "features")
    until(lambda: not alive(pid))


def test_a_workflow_that_its_own_new_compute_cannot_run_is_kept_and_says_why(lab):
    far = "{name: far, version: v1, type: compute, compute: {purpose: runnable, nodePool: {nodeSelector: {a: b}}}}"
    said = apply(lab, f"{far}\n---\n{workflow(step('only', 'true', compute='far'))}").stderr
    assert "It is refused. It was applied, but could not start. Step only: No node" in said
    apply(lab, far.replace("a: b", ""))
    lab("workflow", "start", "flow", "--wait")
    assert lab.json("get", "-n", "flow")[0]["status"]["summary"] == "Execution 1: 1 completed."
