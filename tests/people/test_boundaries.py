"""Real Unix users of one root server, kept apart."""


def test_a_job_runs_as_its_owner(shared):
    bob = shared.bob
    assert bob("run", "--gpus", 1, "--", "id").stdout == bob.execute("id").stdout
