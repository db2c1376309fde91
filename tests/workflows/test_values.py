"""A task's values reach its command as they were written, and none is ignored without a word."""

import json

import pytest

from rota.model.errors import BadInput
from rota.server.features.manifests.formats.task_files import read_task


def task(text, *arguments, run="train", env=None):
    return read_task("task.yaml", f"name: a\nrun: {run}\n{text}".encode(), env or {}, arguments)


@pytest.mark.parametrize(
    ("written", "variable", "value"),
    [
        ('"1.10"', "1.10", "1.10"),
        ("'7'", "7", "7"),
        ('"true"', "true", "true"),
        ("!!str 1e3", "1e3", "1e3"),
        ("{default: '1.10'}", "1.10", "1.10"),
        ("1.10", "1.10", 1.1),
        ("1e3", "1e3", 1000.0),
        ("{type: int, default: '1e3'}", "1000", 1000),
        *((text, text, text) for text in ("010", "no", "on", "1:30", "2026-03-04", "0x1F", "9" * 40)),
    ],
)
def test_a_parameter_keeps_its_spelling(written, variable, value):
    variables = task(f"parameters: {{x: {written}}}").variables
    assert (variables["ROTA_PARAM_X"], json.loads(variables["ROTA_PARAMETERS"])) == (variable, {"x": value})


def test_quoted_versions_in_a_grid_are_distinct_trials():
    assert task("sweeps: {sweep_config: {v: ['1.1', '1.10']}}").sweep.grid == {"v": ["1.1", "1.10"]}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("sweeps: {sweep_config: {v: [1.1, 1.10]}}", "1.1 and 1.10 are one number"),
        ("parameters: {x: {type: int, defualt: 3}}", "Did you mean default?"),
        ("parameters: {x: {type: int, default: 3, max: 2}}", "past the parameter's max"),
        ("parameters: {x: {type: enum, default: c, options: [a, b]}}", "not among"),
        ("parameters: {x: !include other.yaml}", "for a tag"),
        ("setup: ! grep -q x file", "for a tag"),
        ("type: task\ncommands: [train]", "dstack"),
    ],
)
def test_what_would_be_dropped_is_refused_by_its_line(text, said):
    with pytest.raises(BadInput, match=r"task\.yaml, line 3") as refusal:
        task(text)
    assert said in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    ["resources: {fleet_name: lab}", "parameters: {x: {default: 1, step: 2}}", "sweeps: {sweep_config: {x: [1, 1]}}"],
)
def test_what_is_ignored_is_warned_of(text):
    (warning,) = task(text).warnings
    assert warning.startswith("task.yaml, line 3")


def test_several_mappings_are_merged():
    text = "parameters: {a: &a {x: 1}, b: &b {x: 2, y: 3}, c: {<<: [*a, *b]}}"
    assert json.loads(task(text).variables["ROTA_PARAM_C"]) == {"x": 1, "y": 3}


@pytest.mark.parametrize(("words", "env"), [(["--lr", "5"], None), (["--lr=5"], None), ([], {"ROTA_PARAM_LR": "5"})])
def test_the_command_line_sets_a_parameter_of_a_grid(words, env):
    assert task("sweeps: {sweep_config: {lr: [1, 2], n: [3, 4]}}", *words, env=env).sweep.grid == {
        "lr": [5],
        "n": [3, 4],
    }


def test_a_word_that_nothing_reads_is_refused():
    with pytest.raises(BadInput, match=r"would ignore '--rat'.*Did you mean rate"):
        task("parameters: {rate: 1}", "--rat", "5", run="awk '{print $1}'")


def test_words_are_left_to_a_command_that_reads_them():
    assert task("", "--fast", run='train "$@"').warnings == []


def test_a_users_sweep_runs_with_the_values_as_written(shared):
    bob = shared.bob
    text = "name: a\nrun: echo {{v}} {{python}} {{lr}}\nparameters: {v: '1.10'}\n"
    (bob.folder / "sweep.yaml").write_text(text + "sweeps: {sweep_config: {python: [3.10], lr: [1, 2]}}\n")
    sweep = bob.submit("sweep.yaml", "--lr", "5")
    bob.finish(sweep)
    assert bob.logs(f"{sweep}_0") == "1.10 3.10 5\n"
