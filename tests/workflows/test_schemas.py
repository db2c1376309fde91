"""The JSON Schemas agree with the readers, on files as an editor parses them."""

import json
from functools import cache
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

import rota.cli
from rota.server.features.manifests.json_schemas import json_schema
from rota.server.features.manifests.model import Type
from tests.manifests.formats import FORMATS
from tests.workflows.samples import NIGHTLY, TUNE

TEMPLATES = Path(rota.cli.__file__).with_name("commands") / "templates"


@cache
def validator(name):
    Draft7Validator.check_schema(schema := json.loads(json.dumps(json_schema(name, FORMATS))))
    return Draft7Validator(schema)


def faults(name, document):
    return [error.message for error in validator(name).iter_errors(document)]


def test_every_type_has_a_template_that_its_schema_takes():
    documents = [each for path in TEMPLATES.glob("*.yaml") for each in yaml.safe_load_all(path.read_text())]
    assert {each.get("type", "task") for each in documents} == {*Type, "task"}
    for document in (*documents, yaml.safe_load(NIGHTLY), yaml.safe_load(TUNE)):
        assert faults(document.get("type", "task"), document) == []
        assert "type" not in document or faults(None, document) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (None, NIGHTLY.replace("retry:", "retries:")),
        (None, NIGHTLY.replace("Forbid", "Never")),
        (None, NIGHTLY.replace("type: workflow", "type: compute")),
        (None, "{name: default, version: v1, type: limits, limits: {total: {max_runtime: 1h}}}"),
        ("task", TUNE.replace("run:", "command:")),
    ],
    ids=["misspelt key", "unknown value", "wrong body", "no such total", "no run"],
)
def test_a_schema_marks_a_mistake(name, text):
    assert faults(name, yaml.safe_load(text))
