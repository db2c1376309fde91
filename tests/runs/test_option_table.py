"""The table of submit options agrees with what is kept beside it."""

import ast
import inspect
from dataclasses import fields

from rota.model.requests import Request
from rota.server.runs.submit.fields import PARSERS
from rota.wire import options


def test_every_option_has_a_type_in_the_sdk():
    classes = (node for node in ast.walk(ast.parse(inspect.getsource(options))) if isinstance(node, ast.ClassDef))
    keywords = next(each for each in classes if each.name == "Keywords")
    typed = {line.target.id for line in keywords.body if isinstance(line, ast.AnnAssign)}
    assert typed | {"after"} == options.BY_NAME.keys()


def test_every_option_has_a_parser_that_sets_a_field_of_the_request():
    read_elsewhere = {"env", "mounts", "volumes", "buckets", "key", "ship"}
    assert PARSERS.keys() | read_elsewhere == options.BY_NAME.keys()
    assert {parser.field for parser in PARSERS.values()} <= {field.name for field in fields(Request)}
