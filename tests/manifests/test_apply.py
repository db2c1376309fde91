"""apply, get and delete against a real server, and runs on computes."""

from rota.server.features.manifests.formats.files import difference
from tests.support.lab import FOUR_GPUS

MARKED = FOUR_GPUS.replace("[local]", '[local]\nlabels = { purpose = "ml" }\ntaints = ["nvidia.com/gpu:NoSchedule"]')


def apply(lab, text, *arguments, **options):
    return lab("apply", "-f", "-", *arguments, stdin=text, **options)


def names(lab, *arguments):
    return [each["name"] for each in lab.json("get", *arguments)]


def test_the_templates_apply_once_and_a_change_shows_as_a_diff(lab):
    site = lab("template").stdout
    assert "compute ml: would be created" in apply(lab, site, "--lint").stdout
    assert names(lab, "-t", "computes") == ["query-default", "runnable-default"]
    apply(lab, site)
    lab.kill_server()
    assert {each["change"] for each in lab.json("apply", "-f", "-", stdin=site)} == {"unchanged"}
    assert lab.json("pool", "list")[0]["prices"]["gpu"] == 1.5

    changed = apply(lab, site.replace("gpueq: 2", "gpueq: 3").replace("  order: fairshare\n", "")).stdout
    assert "  -  gpueq: 2\n  +  gpueq: 3\n" in changed
    assert lab.json("pool", "list")[0]["order"] == "fifo"
    assert "4 GPU-equivalents, and the limit is 3" in lab("submit", "--gpus", 4, "--", "true", status=3).stderr


def test_a_site_made_by_commands_can_be_kept_in_files_and_made_again(lab):
    me = lab.json("user", "list")[0]["name"]
    for command in (
        "team add Vision --weight 3",
        f"user set {me} --team Vision",
        "limits set --team Vision total.gpueq=3/7 memory=1.5G",
        "pool set local price.gpu.A100=2.25 backfill=none",
    ):
        lab(*command.split())
    (lab.folder / "site/more").mkdir(parents=True)
    (lab.folder / "site/more/all.yml").write_text(saved := lab("get", "--yaml").stdout)
    lab("team", "remove", "Vision")
    lab("pool", "set", "local", "price.gpu.A100=none", "depth=5")
    lab("apply", "-f", "site")
    assert lab("get", "--yaml").stdout == saved


def test_nothing_of_a_bad_file_is_applied(lab):
    before, good = lab("get", "--yaml").stdout, lab("template", "team").stdout
    for bad, status, cause in [
        (lab("template", "etl").stdout.replace("hub #", "nowhere #"), 2, "stdin, line 13: There is no pool 'nowhere'"),
        ("{name: t, version: v1, type: team, team: {members: nobody}}", 2, "line 8: There is no user 'nobody'"),
        ("{name: team-x, version: v1, type: limits, limits: {runs: 1}}", 2, "There is no team 'x'"),
        ("{name: query-default, version: v1, type: compute, compute: {purpose: gpu}}", 3, "must stay query"),
        (good, 2, "is also at stdin, line 1"),
        ("#" * 2_000_000, 2, "limit of 1M"),
    ]:
        assert cause in apply(lab, f"{good}---\n{bad}", status=status).stderr
    assert lab("get", "--yaml").stdout == before


def test_a_tainted_node_takes_only_work_whose_compute_tolerates_it(lab):
    apply(lab.configure(MARKED), "---\n".join(lab("template", name).stdout for name in ("etl", "ml", "query")))
    assert "has the taint nvidia.com/gpu:NoSchedule" in lab("submit", "--", "true", status=3).stderr
    assert "lacks the label purpose=etl" in lab("submit", "--compute", "etl", "--", "true", status=3).stderr
    assert "is for queries" in lab("submit", "--compute", "query", "--", "true", status=3).stderr
    lab("submit", "--compute", "missing", "--", "true", status=4)
    assert lab.finish(lab.submit("--compute", "ml", "--gpus", 1, "--", "true"))["compute"] == "ml"

    tolerant = "{purpose: runnable, nodePool: {tolerations: {operator: Exists}}}"
    apply(lab, f"{{name: runnable-default, version: v1, type: compute, compute: {tolerant}}}")
    lab("run", "--", "true")


def test_a_run_waits_while_its_node_has_a_new_taint(lab):
    run = lab.submit("--hold", "--", "true")
    lab("server", "stop")
    lab.configure(MARKED)("release", run)
    assert "taint" in lab.show(run)["reason"]
    lab("server", "stop")
    assert lab.configure(FOUR_GPUS).finish(run)["state"] == "completed"


def test_delete_is_refused_while_in_use_and_for_what_is_built_in(lab):
    apply(lab.configure(MARKED), ml := lab("template", "ml").stdout)
    run = lab.submit("--compute", "ml", "--hold", "--", "true")
    apply(lab, both := f"{lab('template', 'etl').stdout}---\n{ml}")
    assert f"in use by run {run}" in lab("delete", "-f", "-", stdin=both, status=3).stderr
    assert "etl" in names(lab)
    assert "purpose=gpu nodes=purpose:ml" in lab("get").stdout
    assert "built in" in lab("delete", "-t", "compute", "-n", "runnable-default", status=3).stderr
    lab("cancel", run)
    lab("delete", "-f", "-", stdin=ml)
    lab("get", "-n", "ml", status=4)
    lab("delete", "-t", "compute", "-n", "ml", status=4)


def test_a_team_with_members_or_money_is_not_deleted(lab):
    me = lab.json("user", "list")[0]["name"]
    apply(lab, f"{{name: speech, version: v1, type: team, team: {{members: {me}}}}}")
    assert f"in use by user {me}" in lab("delete", "-t", "team", "-n", "speech", status=3).stderr
    assert "own monthly_credits do not limit" in lab("credits", "grant", "--team", "speech", "2.5").stderr
    assert "paid by team speech" in lab("limits", "set", "--user", me, "monthly_credits=0").stderr
    assert "paid by team speech" in lab("limits").stderr
    lab("pool", "set", "local", "price.cpu=5")
    assert "after about 30m" in lab("submit", "--hold", "--", "true").stderr
    lab("cancel", "--all")
    take_back = lab("team", "remove", "speech", status=3).stderr.split("`")[1]
    lab(*take_back.split()[1:])
    lab("team", "remove", "speech")


def test_very_long_manifests_are_not_compared_line_by_line():
    text = "".join(f"line {number}\n" for number in range(50_000))
    assert (
        difference(text, text.replace("1\n", "one\n")) == "The changes are not shown, since it has over 2,000 lines.\n"
    )
    assert difference(text, text) == ""
