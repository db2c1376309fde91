"""A form that would kill running work names it, and asks first."""

from tests.support.console import ConsoleClient


def question_of(admin, path, fields):
    """Send a form, and return the question that it raises, or None if it was saved."""
    answer = admin.send_form(path, fields).json()
    assert answer.get("error") in (None, "unconfirmed"), answer
    return answer.get("message")


def test_taking_someone_out_of_a_team_asks_only_if_it_kills_a_run(shared):
    admin, bob = ConsoleClient.of(shared.alice), shared.bob
    for team in ("vision", "speech"):
        shared("team", "add", team)
    shared("user", "set", bob.name, "--team", "vision", "--team", "speech")
    bob.reach(run := bob.submit("--name", "train", "--", "sleep", "1000"), "running")
    assert question_of(admin, "/admin/people/change", {"name": bob.name, "teams": "vision"}) is None
    assert f"train ({run})" in question_of(admin, "/admin/people/change", {"name": bob.name, "teams": "speech"})
    assert bob.show(run)["state"] == "running"
    admin.do("/admin/people/change", {"name": bob.name, "teams": "speech"})
    assert bob.finish(run)["state"] == "cancelled"


def test_closing_a_bucket_or_making_it_read_only_asks_only_if_it_kills_a_run(shared, minio):
    admin, bob = ConsoleClient.of(shared.alice), shared.bob
    minio.new_bucket().add_to(shared)
    bob.reach(run := bob.submit("--name", "train", "--bucket", "data:/data", "--", "sleep", "1000"), "running")
    assert question_of(admin, "/buckets/change", {"name": "data", "users": bob.name}) is None
    for change in ({"users": shared.carol.name}, {"read_only": "on"}):
        assert f"train ({run})" in question_of(admin, "/buckets/change", {"name": "data", **change})
    assert bob.show(run)["state"] == "running"
