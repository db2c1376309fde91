"""What a manifest has that Rota does not use, and how many resources one person may apply."""

import pytest

from rota.server.features.manifests.service import MAX_OWNED

WORKFLOW = (
    "{name: %s, version: v1, type: workflow, %s workflow: {schedule: {cron: '@yearly'}, dag: [{name: a, spec: %s}]}}"
)


@pytest.mark.parametrize(
    ("manifest", "key"),
    [
        (WORKFLOW % ("one", "workspace: public,", "{run: 'true'}"), "workspace"),
        (WORKFLOW % ("one", "", "{run: 'true', logLevel: INFO}"), "logLevel"),
        ("{name: two, version: v1, type: service, service: {title: Demo, run: 'true'}}", "title"),
        ("{name: two, version: v1, type: service, service: {run: x, ingress: {enabled: false, path: /a}}}", "path"),
        ("{name: three, version: v1, type: cluster, cluster: {type: minerva, minerva: {debug: {a: b}}}}", "debug"),
    ],
)
def test_a_key_that_is_ignored_is_named(lab, manifest, key):
    answer = lab("apply", "--lint", "-f", "-", stdin=manifest)
    assert "would be created" in answer.stdout
    assert f"line 1: {key} " in answer.stderr


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("{stack: 'spark:1.0', stackSpec: {job: {}}}", "spark:1.0"),
        ("{run: x, resources: {requests: {gpu: 2}, limits: {gpu: 1}}}", "not within its limit"),
    ],
)
def test_a_step_that_cannot_be_obeyed_is_refused(lab, spec, said):
    assert said in lab("apply", "--lint", "-f", "-", stdin=WORKFLOW % ("one", "", spec), status=2).stderr


def test_one_persons_schedules_are_capped(shared):
    manifests = "\n---\n".join(WORKFLOW % (f"w{n}", "", "{run: 'true'}") for n in range(MAX_OWNED + 1))
    assert f"the limit is {MAX_OWNED}" in shared.bob("apply", "-f", "-", stdin=manifests, status=3).stderr
    assert shared.bob.json("get", "-t", "workflow") == []
