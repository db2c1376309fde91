"""Workflows and task files, read without a server."""

import json
import subprocess
from base64 import b64encode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota.model.errors import BadInput
from rota.model.gpus import GpuRequest
from rota.model.storage.secrets import NAMES_VARIABLE
from rota.server.features.manifests.formats.documents import write_documents
from rota.server.features.workflows.model import Concurrency, Schedule
from rota.server.runs.submit.parsing import Submission, read_submission
from tests.manifests.formats import as_document, read_manifests
from tests.workflows.samples import AS_SAVED, NIGHTLY, TUNE, step, workflow


def manifest(text):
    return read_manifests([("flow.yaml", text.encode() if isinstance(text, str) else text)])[0]


def task(text, **options):
    content = b64encode(text.encode() if isinstance(text, str) else text).decode()
    return read_submission(Submission(script={"path": "/lab/task.yaml", "content": content}, **options))


def test_a_workflow_says_what_its_file_does_and_is_written_back_the_same():
    read = manifest(NIGHTLY)
    extract, train = read.body.steps
    assert read.body.schedule == Schedule("30 2 * * *", "Europe/Berlin", Concurrency.FORBID)
    assert extract.request.command == ("sh", "-c", " date > /workspace/day ")
    assert (extract.request.image, extract.request.millicpus, extract.request.memory) == ("python:3.12", 500, 3 << 29)
    assert (extract.environment["DAY"], extract.environment["EMPTY"]) == ("07", "")
    assert (train.dependencies, train.request.retries, train.request.time) == (("extract",), 2, 5400)
    assert (train.request.gpus, train.request.secrets) == (GpuRequest(1), ("HF_TOKEN",))
    assert manifest(write_documents([as_document(read)])) == read


def test_a_task_says_what_its_file_does_and_the_command_line_wins():
    request, payload, warnings, _ = task(TUNE)
    assert (request.name, request.pool, request.time, request.millicpus) == ("tune", "local", 1800, 2000)
    assert (request.memory, request.gpus, request.secrets) == (4 << 30, GpuRequest(1, "A100"), ("HF_TOKEN",))
    assert (str(request.array), request.sweep.metric, warnings) == ("0-3", "eval/loss", [])
    trial = request.sweep.variables(2)
    assert json.loads(trial["ROTA_PARAMETERS"]) == {"epochs": 3, "rate": 3e-5, "release": "1.10", "batch": 16}
    assert (trial["ROTA_PARAM_BATCH"], trial["ROTA_PARAM_RELEASE"]) == ("16", "1.10")

    request, payload, _, _ = task(TUNE, gpus="0", time="5m", env={"KEY": "mine"})
    assert (request.gpus.count, request.time, request.secrets, payload.environment["KEY"]) == (0, 300, (), "mine")


def test_skypilots_ways_of_asking_are_read_and_what_only_a_cloud_could_do_is_named():
    resources = "{cpus: 4+, memory: 1.5+, accelerators: {H100: 2}, image_id: 'docker:python:3.12', use_spot: true}"
    request, _, warnings, _ = task(f"name: a\nrun: b\nresources: {resources}")
    assert (request.millicpus, request.memory, request.gpus) == (4000, 3 << 29, GpuRequest(2, "H100"))
    assert request.image == "python:3.12"
    assert warnings == ["task.yaml, line 3: use_spot is for a cloud's machines, and is ignored."]


@pytest.mark.parametrize("saved", AS_SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved):
    assert manifest(AS_SAVED[saved](NIGHTLY)) == manifest(NIGHTLY)
    assert task(AS_SAVED[saved](TUNE)) == task(TUNE)


@pytest.mark.parametrize(
    ("old", "new", "line", "hint"),
    [
        ("[extract]", "[extrakt]", 23, "there is no step 'extrakt'. Did you mean extract?"),
        ("[extract]", "[train]", 23, "train would wait for itself"),
        ("- name: extract\n", "- name: extract\n      dependencies: train\n", 11, "by way of train, extract"),
        ("name: train", "name: extract", 22, "also at flow.yaml, line 10"),
        ("30 2 * * *", "30 2 * *", 6, "it needs five fields"),
        ("30 2 * * *", "30 25 * * *", 6, "bad hour"),
        ("30 2 * * *", "0 0 30 2 *", 6, "bad day-of-month"),
        ("Europe/Berlin", "Europe/Berlim", 7, "Did you mean Europe/Berlin?"),
        ("Europe/Berlin", "../../etc/passwd", 7, "is not a time zone"),
        ("Forbid", "Never", 8, "'Allow', 'Forbid' or 'Replace'"),
        ("Europe/Berlin", "berlin", 7, "Did you mean Europe/Berlin?"),
        ("Europe/Berlin", "CEST", 7, "Write it like Europe/Berlin"),
        ('"30 2 * * *"', "*/5 * * * *", 6, "a * at the start of a value. Put quotes"),
        ('"30 2 * * *"', "@daily", 6, "a @ at the start of a value. Put quotes"),
        ("  dag:", "  steps:", 9, "Did you mean dag?"),
        ("time: 90m", "image: python", 28, "Put image under stackSpec."),
        ("time: 90m", "gpus: 1", 28, "Put gpu under resources, then requests."),
        ("time: 90m", "dependencies: [a]", 28, "Put it beside spec"),
        ("        run: cat", "      run: cat", 31, "Put run under spec."),
        ("{count: 2, strategy: OnFailure}", "2", 24, "It takes count, strategy."),
        ("count: 2", "count: two", 24, "count must be a whole number."),
        ("1.5Gi", "100Mi", 14, "more memory than its limit"),
        ("secrets: HF_TOKEN", "secrets: HF-TOKEN", 29, "cannot be a secret's name"),
        ("cpu: 500m", "cpus: 500m", 15, "Did you mean cpu?"),
        ("256Mi", "256", 15, "needs a unit"),
        ("{gpu: 1}", "{gpu: [1]}", 27, "single value"),
        ("time: 90m", "time: 90", 28, "needs a unit"),
        ("results:/results", "results", 30, "buckets: 'results' is not NAME:PATH"),
        ("run: cat", "description: cat", 31, "there is no key 'description'"),
        ("          command: [sh, -c]\n", "", 11, "there is nothing to run"),
        ("DAY: 07", 'DAY: "{{secret.DAY}}"', 11, "List it under secrets"),
        ("count: 2", "count: 101", 24, "100"),
    ],
)
def test_a_mistake_in_a_workflow_gets_its_file_line_and_hint(old, new, line, hint):
    with pytest.raises(BadInput, match=f"^flow.yaml, line {line}: ") as refusal:
        manifest(NIGHTLY.replace(old, new))
    assert hint in str(refusal.value)


@pytest.mark.parametrize(
    ("old", "new", "line", "hint"),
    [
        ("run:", "runs:", 11, "Did you mean run?"),
        ("run: python train.py", "run: ' '", 11, "run is empty"),
        ("accelerators: A100:1", "gpus: 1", 7, "Did you mean accelerators?"),
        ("memory: 4", "memory: lots", 6, "is not a size"),
        ("A100:1", "A100:0.5", 7, "is not a GPU request"),
        ('"Bearer {{secret.HF_TOKEN}}"', "{{secret.HF_TOKEN}}", 9, "Put quotes round"),
        ("secret.HF_TOKEN", "secret.HF-TOKEN", 9, "cannot be a secret's name"),
        ("type: string", "type: int", 15, "'1.10' is not of the type int"),
        ("type: string", "type: strng", 15, "Did you mean string?"),
        ("  rate: 2e-5", "  epochs: 2", 14, "given twice"),
        ("batch: [16, 32]", "batch: 16, 32", 19, "square brackets"),
        ("batch: [16, 32]", "batch: []", 19, "needs a list"),
        ("batch: [16, 32]", "Epochs: [1]", 19, "would be one variable"),
        ("[16, 32]", f"&a {list(range(40))}\n    b: *a", 17, "this grid has 3,200"),
        ("minutes_requested: 30", "github_repo_dir: src", 2, "needs a github_repo_url"),
        ("minutes_requested: 30", "version: v1\ntype: workflow", 3, "rota apply -f"),
    ],
)
def test_a_mistake_in_a_task_gets_its_file_line_and_hint(old, new, line, hint):
    with pytest.raises(BadInput, match=f"^task.yaml, line {line}: ") as refusal:
        task(TUNE.replace(old, new))
    assert hint in str(refusal.value)


def test_a_misspelt_placeholder_is_named_and_a_task_is_told_from_a_manifest():
    _, _, (warning,), _ = task(TUNE.replace("train.py", "train.py {{rat}} {{rate}} {{.Go}}"))
    assert warning == "task.yaml: {{rat}} is not a parameter, and is left as it is. Did you mean rate?"
    with pytest.raises(BadInput, match="Give it to `rota submit`"):
        manifest(TUNE)


def test_too_many_steps_are_refused():
    with pytest.raises(BadInput, match="limit of 500"):
        manifest(workflow(*(step(f"s{n}", "true") for n in range(501))))


@given(st.data())
def test_any_damage_is_read_or_refused_with_a_line(data):
    text, read = data.draw(st.sampled_from([(NIGHTLY, manifest), (TUNE, task)]))
    at, damage = data.draw(st.integers(0, len(text))), data.draw(st.text(" \n:-[]{},&*'\"\\0a~", max_size=4))
    try:
        told = read(text[:at] + damage + text[at + data.draw(st.integers(0, 12)) :]) and ".yaml, line "
    except BadInput as error:
        told = str(error)
    assert ".yaml, line " in told


def test_a_value_is_never_read_as_shell_wherever_its_placeholder_stands(tmp_path):
    value = "a'b\" $(touch made) `touch made`; *"
    run = "# it's a comment\nprintf '%s\\n' \"{{ text }}\" 'in {{text}} quotes' \"$KEY\" '{{.Go}}'; echo {{text}} >&2"
    file = {"name": "t", "run": run, "parameters": {"text": value}, "envs": {"KEY": "it's $HOME {{secret.TOKEN}}"}}
    _, payload, _, _ = task(json.dumps(file))
    command, variables = ["bash", "-c", payload.script.text], {**payload.environment, "TOKEN": value}
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == [value, f"in {value} quotes", f"it's $HOME {value}", "{{.Go}}"]
    assert not list(tmp_path.iterdir())


def test_only_the_variables_that_hold_a_secret_are_kept_from_jobs_that_it_submits():
    envs = {"KEY": "{{secret.TOKEN}}", "RATE": "{{rate}}"}
    file = {"name": "t", "run": f"echo ${NAMES_VARIABLE}", "parameters": {"rate": "1"}, "envs": envs}
    _, payload, _, _ = task(json.dumps(file))
    said = subprocess.check_output(["bash", "-c", payload.script.text], env={**payload.environment, "TOKEN": "s"})
    assert said == b",KEY\n"
