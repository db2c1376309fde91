"""Puts macros in front of DuckDB's file readers, so that every read gets the options that query_files.py chooses.

`FROM 'x.csv'` and views reach the macros too. A macro looks its call up in a variable. If the call is not there, the
statement fails while it is being bound, before it has done anything. The call is planned, and the statement retried.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import duckdb

from rota.server.features.queries.query_files import Files, sql_name

_READERS = {
    "csv": ("read_csv", "read_csv_auto"),
    "json": ("read_json", "read_json_auto", "read_ndjson", "read_ndjson_auto"),
    "parquet": ("read_parquet", "parquet_scan"),
}
_FORMAT_OF = {name: kind for kind, names in _READERS.items() for name in names}
_UNPLANNED = re.compile(r"rota-unplanned-read:([0-9A-F]+)")
# DuckDB has these without being asked, but only straight from a reader.
_VIRTUAL_COLUMN = re.compile(r"""(?:column|named|field) ["'](filename|file_row_number)["']""", re.IGNORECASE)
_NO_OPTION = re.compile(r"Macro \"?(read_\w+|parquet_scan)\"?\(\) does not support the supplied arguments")
_COPY_FROM = re.compile(
    r"COPY\s[^']*\sFROM\s+'(?P<path>(?:[^']|'')+)'\s*(?:WITH\s*)?(?:\((?P<options>.*)\))?\s*", re.I | re.S
)


def reader_macros(database: Any) -> str:
    """Return the statements that define the macros, with every option that this DuckDB's readers take."""
    statements = []
    listing = "SELECT function_name, max(parameters) FROM duckdb_functions() WHERE function_name IN ? GROUP BY ALL"
    for function, parameters in database.execute(listing, [list(_FORMAT_OF)]).fetchall():
        options = [sql_name(each) for each in parameters[1:]]
        given = ", ".join(f"{each} := {each}" for each in options)
        call = f"hex(to_json(struct_pack(reader := '{function}', path := rota_path, {given}))::VARCHAR)"
        # A binder's error, unlike one from error(), leaves a transaction open.
        unplanned = f"""'SELECT "rota-unplanned-read:' || {call} || '"'"""
        statements.append(
            f"CREATE TEMP MACRO {function}(rota_path, {', '.join(f'{each} := NULL' for each in options)}) AS TABLE "
            f"FROM query(coalesce(getvariable('rota_reads')[md5({call})], {unplanned}))"
        )
    return ";".join(statements)


def run_checked(cursor: Any, sql: str, note: Callable[[str], None]) -> Any:
    """Run the statements on a cursor that has the macros. Return the last one's relation, or None if it has no rows."""
    cursor.extract_statements(sql)  # a syntax error anywhere stops them all
    statements, files, result = list(_statements(sql)), Files(cursor, note), None
    for number, statement in enumerate(statements, 1):
        result = _run(cursor, cursor.sql if number == len(statements) else cursor.execute, statement, files)
    return result


def _run(cursor: Any, execute: Callable[[str], Any], statement: str, files: Files) -> Any:
    plans: dict[str, str] = {}
    virtual: dict[str, bool] = {}
    _check_copy(statement, files)
    while True:
        reads = "SET VARIABLE rota_reads = map(list_transform(?::VARCHAR[], lambda call: md5(call)), ?::VARCHAR[])"
        cursor.execute(reads, [list(plans), list(plans.values())])
        try:
            return execute(statement)
        except duckdb.Error as error:
            unplanned, column = _UNPLANNED.search(str(error)), _VIRTUAL_COLUMN.search(str(error))
            if unplanned and unplanned[1] not in plans:
                plans[unplanned[1]] = _plan(unplanned[1], virtual, files)
            elif isinstance(error, duckdb.BinderException) and plans and column and column[1].lower() not in virtual:
                virtual[column[1].lower()] = True
                plans.clear()
            elif reader := _NO_OPTION.search(str(error)):
                advice = "Give it a path, and then DuckDB's options for it, as in header=true."
                raise duckdb.BinderException(f"{reader[1]} does not take these arguments. {advice}") from None
            else:
                raise


def _plan(call: str, virtual: dict[str, bool], files: Files) -> str:
    options = {name: value for name, value in json.loads(bytes.fromhex(call)).items() if value is not None}
    reader, path = options.pop("reader"), options.pop("path", None)
    options = {**virtual, **options}
    if _FORMAT_OF[reader] == "csv":
        return files.csv(path, options)
    return files.json(reader, path, options) if _FORMAT_OF[reader] == "json" else files.parquet(path, options)


def _check_copy(statement: str, files: Files) -> None:
    """Check the file of a `COPY t FROM 'x.csv'`, which reaches no macro, unless the statement says how to read it."""
    copy = _COPY_FROM.fullmatch(statement)
    if copy and re.search(r"\.[ct]sv(\.gz|\.zst)?$", copy["path"], re.IGNORECASE):
        words = set(re.findall(r"\w+", (copy["options"] or "").lower()))
        if words <= {"format", "csv", "header", "true"}:
            files.check_copy(copy["path"].replace("''", "'"), "header" in words)


def _as_named_argument(piece: str, word: str) -> str:
    """Rewrite the token after an option's name: `=` becomes `:=`, and an option with no value gets `:= true`."""
    if re.fullmatch(r"=[-+]?", word):
        return f" := {piece[1:]}"
    return f" := true{piece}" if word in (",", ")") else piece


def _statements(sql: str) -> Iterator[str]:
    """Split the SQL into statements, and write a reader's `option=value` as a macro takes it, `option:=value`."""
    data = sql.encode()
    tokens = duckdb.tokenize(sql)
    ends = [*(start for start, _ in tokens[1:]), len(data)]
    pieces: list[str] = []
    words: list[str] = []  # the pieces that are no comments, without their spaces
    calls: list[str] = []  # what stands before each open bracket
    for (start, kind), end in zip(tokens, ends):  # noqa: B905  older Pythons lack strict
        piece = data[start:end].decode()
        if kind == duckdb.token_type.comment:
            if words:
                pieces.append(piece)
            continue
        word = piece.strip().strip('"').lower()
        if word == ";":
            if words:
                yield "".join(pieces)
            pieces, words = [], []
            continue
        if calls and calls[-1] in _FORMAT_OF and words[-2:-1] == [","]:  # the piece before this one is an option's name
            piece = _as_named_argument(piece, word)
        if word in ("(", "[", "{"):
            calls.append(words[-1] if words else "")
        elif word in (")", "]", "}") and calls:
            calls.pop()
        pieces.append(piece)
        words.append(word)
    if words:
        yield "".join(pieces)
