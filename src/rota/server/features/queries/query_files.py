"""Chooses the options with which DuckDB reads a file, so that it gives the right table or an error that names the line.

Left to itself, DuckDB settles on whatever dialect fits a sample, even one that drops lines or makes one column of all.
Here it detects the delimiter and, from the whole file, the types. The rest is fixed, and the caller's options win.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import duckdb

_MOST_NOTES = 5  # for one query
_COLUMNS_AT_ONCE = 200  # that are checked in one pass, since each takes memory
_HEAD_LINES = 30  # in which the header is looked for
_ALIASES = {
    **dict.fromkeys(("sep", "separator", "delimiter"), "delim"),
    **dict.fromkeys(("column_types", "dtypes"), "types"),
    "column_names": "names",
    "date_format": "dateformat",
    "timestamp_format": "timestampformat",
    "null": "nullstr",
}
# Options of a whole read, and not of the way in which one file is parsed.
_OF_READ = (
    *("filename", "file_row_number", "hive_partitioning", "hive_types", "hive_types_autocast", "allow_empty"),
    *("union_by_name", "files_to_sniff", "store_rejects", "rejects_table", "rejects_scan", "rejects_limit"),
)
_OF_DETECTION = ("sample_size", "types", "names", "all_varchar", "normalize_names", "auto_type_candidates", "columns")
_OF_BYTES = ("compression", "encoding", "max_line_size", "maximum_line_size", "buffer_size")
_LENIENT = ("ignore_errors", "store_rejects", "rejects_table", "rejects_scan")

_WHOLE = r"-?(0|[1-9]\d*)|\+\d{1,6}"
_ISO_DATE = r"\d{4}[-/. ]\d\d?[-/. ]\d\d?"
# A column keeps the type that DuckDB detected only if each value has this form. Others, such as 0x1F, NO, 1:30 or
# an integer with more digits than a DOUBLE holds, would be changed by it.
_UNCHANGED_BY = {
    "BIGINT": _WHOLE,
    "HUGEINT": _WHOLE,
    "DOUBLE": r"[-+]?((0|[1-9]\d{0,14})|((0|[1-9]\d*)?[.,]\d*)(e[-+]?\d+)?|\d+e[-+]?\d+|nan|inf|infinity)",
    "BOOLEAN": "true|false",
    "TIME": r"\d\d?:\d\d:\d\d(\.\d+)?",
    "DATE": f"{_ISO_DATE}|-?infinity",
    "TIMESTAMP": rf"{_ISO_DATE}([ T][\d:.]+Z?( ?[AP]M)?)?|-?infinity",
    "TIMESTAMP WITH TIME ZONE": rf"{_ISO_DATE}[ T][\d:.]+ ?(Z|UTC|[-+][\d:]+)",
}
_NUMBER = r"[-+]?\d[\d.,]*(e[-+]?\d+)?"
_MALFORMED_JSON = re.compile(
    r'Malformed JSON in file "(?P<path>.*)", at byte \d+ in line (?P<line>\d+): (?P<cause>[^.]*)'
)
_NUMERIC = ("BIGINT", "HUGEINT", "DOUBLE")  # each holds those before it
_UNKNOWN = "NULL"  # the type of a column with no values


def sql_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + "}"
    return "NULL" if value is None else str(value)


def _from(reader: str, path: Any, options: dict[str, Any]) -> str:
    """Return a query that calls DuckDB's own reader, and not the macro of its name."""
    arguments = [_literal(path), *(f"{sql_name(name)} = {_literal(value)}" for name, value in options.items())]
    return f"FROM system.main.{reader}({', '.join(arguments)})"


def _matches(name: str, pattern: str) -> str:
    return f"regexp_full_match(trim({sql_name(name)}), {_literal(pattern)}, 'i')"


def _without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


class _Layout(NamedTuple):
    """How one CSV file is read."""

    path: str
    options: dict[str, Any]
    types: dict[str, str]
    too_long_for_double: set[str]


class Files:
    """Plans reads of files.

    Each public method returns the query that replaces a reader's call, or raises duckdb.Error.
    """

    def __init__(self, cursor: Any, note: Callable[[str], None]) -> None:
        self._cursor, self._send_note = cursor, note
        self._notes: set[str] = set()

    def parquet(self, path: Any, given: dict[str, Any]) -> str:
        """Read Parquet files by column name. By default DuckDB keeps only the first file's columns and types."""
        return _from("read_parquet", path, given if "schema" in given else {"union_by_name": True, **given})

    def json(self, reader: str, path: Any, given: dict[str, Any]) -> str:
        """Read JSON files, with types detected from all of their values."""
        given = {_ALIASES.get(name, name): value for name, value in given.items()}
        if "columns" in given or "schema" in given or given.get("auto_detect") is False:
            return _from(reader, path, given)
        options = {"sample_size": -1, "maximum_sample_files": -1, "dateformat": "%Y-%m-%d", **given}
        parsing = {**_without(options, *_OF_READ), "hive_partitioning": False}
        try:
            types = {name: kind for name, kind, *_ in self._rows(f"DESCRIBE {_from(reader, path, parsing)}")}
        except duckdb.InvalidInputException as error:
            raise self._with_true_line(error) from None
        dated = "dateformat" in given or "timestampformat" in given
        checked = {name: kind for name, kind in types.items() if kind in _UNCHANGED_BY and kind not in _NUMERIC[:2]}
        checked = {name: kind for name, kind in checked.items() if not (dated and kind.startswith(("DATE", "TIMES")))}
        if checked and list(types) != ["json"]:
            as_text = _from(reader, path, {**parsing, "columns": dict.fromkeys(checked, "VARCHAR")})
            tests = {name: f"bool_and({_matches(name, _UNCHANGED_BY[kind])})" for name, kind in checked.items()}
            types.update({name: "VARCHAR" for name, same in self._each(tests, as_text).items() if same is False})
            options["columns"] = types
        return _from(reader, path, options)

    def csv(self, path: Any, given: dict[str, Any]) -> str:
        """Read CSV files. Those with different columns are joined by name, in types that hold all the values."""
        given = {_ALIASES.get(name, name): value for name, value in given.items()}
        matches = [self._rows(f"FROM glob({_literal(each)})") for each in (path if isinstance(path, list) else [path])]
        if not (matches and all(matches)) or "schema" in given or given.get("auto_detect") is False:
            return _from("read_csv", path, given)
        parsing = _without(given, *_OF_READ)
        if any(map(given.get, _LENIENT)):
            parsing["ignore_errors"] = True
        layouts = [layout for found in matches for (file,) in found if (layout := self._layout(file, parsing))]
        if not layouts:
            return _from("read_csv", path, given)
        if given.get("union_by_name") is False and any(
            each.types.keys() != layouts[0].types.keys() for each in layouts
        ):
            raise duckdb.InvalidInputException(f"The files of {path} have different columns. Leave out union_by_name.")
        types, of_read = _common_types(layouts), {name: given[name] for name in _OF_READ if name in given}
        reads = []
        for (options, names), alike in groupby(layouts, lambda each: (each.options, list(each.types))):
            fixed = {"auto_detect": False, "columns": {name: types[name.lower()] for name in names}}
            paths = [each.path for each in alike]
            reads.append(_from("read_csv", paths, {**options, **_without(of_read, "union_by_name"), **fixed}))
        return " UNION ALL BY NAME ".join(reads)

    def check_copy(self, path: str, header: bool) -> None:
        """Refuse what `csv` refuses. The table that is copied into settles whether line 1 is a header."""
        self.csv(path, {"header": header} if header else {"header": True, "skip": 0})

    def _with_true_line(self, error: Exception) -> Exception:
        """Correct the line number in a JSON error. DuckDB numbers lines from 2, and does not count blank ones."""
        if not (bad := _MALFORMED_JSON.search(str(error))):
            return error
        found = self._rows(
            f"{self._lines(bad['path'], {})} WHERE trim(line) != '' LIMIT 1 OFFSET {int(bad['line']) - 2}"
        )
        problem = f"{bad['path']}, line {found[0][1] if found else bad['line']}: this is not JSON ({bad['cause']})."
        return duckdb.InvalidInputException(f"{problem}\nFix the line, or give read_json ignore_errors=true.")

    def _layout(self, path: str, given: dict[str, Any]) -> _Layout | None:
        """Work out how to read a CSV file. Return None if it is empty."""
        head = [line or "" for line, _ in self._rows(f"{self._lines(path, given)} LIMIT {_HEAD_LINES}")]
        if not any(line.strip() for line in head):
            return None
        options = {**self._dialect(path, head, given), **given}
        found = self._detect(path, head, options)
        if "header" not in given and not found["HasHeader"] and "columns" not in given and "names" not in given:
            raise _refusal(path, options["skip"] + 1, "this could be the header or data", "header=true", "header=false")
        if options["skip"] and "skip" not in given:
            self._note(f"{path}: its header is on line {options['skip'] + 1}. What stands above that is left out.")
        types = {column["name"]: column["type"] for column in found["Columns"]}
        types = dict(given.get("columns") or types)
        options = {"header": found["HasHeader"], **_without(options, *_OF_DETECTION, "auto_detect")}
        layout = _Layout(path, options, types, set())
        if given.get("sample_size", -1) == -1:
            self._check_values(layout, given, found)
        else:  # the caller has chosen to have only a sample looked at
            formats = {"dateformat": found["DateFormat"], "timestampformat": found["TimestampFormat"]}
            options.update({name: form for name, form in formats.items() if form and name not in options})
        return layout

    def _dialect(self, path: str, head: list[str], given: dict[str, Any]) -> dict[str, Any]:
        """Return the delimiter that DuckDB finds when bad lines do not sway it, and the count of title lines."""
        fixed = {"quote": '"', "comment": "", **_without(given, *_OF_DETECTION)}
        delimiter, escape = given.get("delim", ","), fixed["quote"]
        for leniency in ({"ignore_errors": True}, {}, {"null_padding": True}):
            try:
                found = self._sniff(path, {**fixed, **leniency})
            except duckdb.InvalidInputException:
                continue
            if len(found["Columns"]) > 1 or "delim" in given:
                delimiter, escape = found["Delimiter"], "\\" if found["Escape"] == "\\" else escape
                break
        titles = 0 if given.get("header") is False or given.get("comment") else _titles(head, delimiter)
        if given.get("skip", titles) < len(head) and delimiter not in head[given.get("skip", titles)]:
            delimiter = delimiter if given.get("comment") or given.get("null_padding") else ","
        return {"delim": delimiter, "quote": '"', "escape": escape, "comment": "", "skip": titles}

    def _detect(self, path: str, head: list[str], options: dict[str, Any]) -> dict[str, Any]:
        """Have DuckDB find the header and the types. If it cannot, have it read the file, which names the bad line."""
        # sniff_csv, unlike read_csv, would hold `columns` to the header's names.
        typed = {"types": list(options["columns"].values())} if "columns" in options else {}
        try:
            return self._sniff(path, {"sample_size": -1, **_without(options, "columns"), **typed})
        except duckdb.InvalidInputException:
            _require_one_line_ending(path, options)
            header = next((line for line in head[options["skip"] :] if line), "")
            width = len(options.get("columns") or _fields(header, options["delim"]))
            plain = {"columns": {f"column{n}": "VARCHAR" for n in range(width)}, "auto_detect": False, "header": False}
            strict = _from("read_csv", path, {**_without(options, *_OF_DETECTION), **plain})
            self._rows(f"SELECT count(COLUMNS(*)) {strict}")
            raise

    def _check_values(self, layout: _Layout, given: dict[str, Any], found: dict[str, Any]) -> None:
        """Read the whole file as text, and change `layout` where its types would change a value."""
        path, options, types, _ = layout
        as_text = _from(
            "read_csv",
            path,
            {**options, "auto_detect": False, "hive_partitioning": False, "columns": dict.fromkeys(types, "VARCHAR")},
        )
        chosen = given.get("columns") or given.get("types") or {}
        chosen = {name.lower() for name in (chosen if isinstance(chosen, dict) else list(types)[: len(chosen)])}
        free = {} if given.get("all_varchar") else {name: types[name] for name in types if name.lower() not in chosen}
        free = _without(free, *self._settle_dates(layout, as_text, given, found, set(free)))
        patterns = {**_UNCHANGED_BY, "VARCHAR": _NUMBER}
        if "thousands" in given:
            patterns = _without(patterns, *_NUMERIC)
        tests = {
            name: f"[count({sql_name(name)}), count_if({_matches(name, patterns[kind])}), "
            + (f"max(length({sql_name(name)}))]" if kind in _NUMERIC else "0]")
            for name, kind in free.items()
            if kind in patterns
        }
        for name, (values, matching, longest) in self._each(tests, as_text).items():
            if not values:
                types[name] = _UNKNOWN
            elif types[name] == "VARCHAR":
                if matching * 2 >= values:
                    self._check_numbers_in_text(layout, as_text, name, given)
            elif matching < values:
                types[name] = "VARCHAR"
            elif types[name] == "DOUBLE":
                if options["delim"] == ";" and "decimal_separator" not in given:
                    self._require_decimal_points(layout, as_text, name)
            elif longest > 15:
                layout.too_long_for_double.add(name)

    def _settle_dates(
        self, layout: _Layout, as_text: str, given: dict[str, Any], found: dict[str, Any], detected: set[str]
    ) -> list[str]:
        """Fix the formats of dates and timestamps in `layout`. Return the columns that need no other check."""
        settled = []
        for kind, option in (("DATE", "dateformat"), ("TIMESTAMP", "timestampformat")):
            names, form = [name for name, each in layout.types.items() if each == kind], found[f"{kind.title()}Format"]
            if option in given or (form and "%Y" in form):
                settled += names
            if form and names and option not in given:
                if "%Y" in form or detected.isdisjoint(names):
                    self._require_clear_order(layout, as_text, names, option, form)
                layout.options[option] = form
        return settled

    def _require_clear_order(self, layout: _Layout, as_text: str, names: list[str], option: str, form: str) -> None:
        """Refuse dates that would all be valid with the day and the month swapped."""
        if form.startswith("%Y"):
            return
        swapped = re.sub("%[dm]", lambda match: "%m" if match[0] == "%d" else "%d", form)
        for name in names:
            one, other = (f"try_strptime({sql_name(name)}, {_literal(each)})" for each in (form, swapped))
            query = f"SELECT count({one}) = count({other}), first({sql_name(name)}) FILTER ({one} != {other}) {as_text}"
            ((both_fit, value),) = self._rows(query)
            if both_fit and value:
                problem = f"{value!r} could have the day or the month first"
                choices = (f"{option}={_literal(each)}" for each in (form, swapped))
                raise _refusal(layout.path, self._line_of(layout, value), problem, *choices)

    def _require_decimal_points(self, layout: _Layout, as_text: str, name: str) -> None:
        """Refuse numbers such as 1.200 in a file with semicolons, where that is as likely to be twelve hundred."""
        grouped = _matches(name, r"-?(0|[1-9]\d{0,2}(\.\d{3})*)")
        query = (
            f"SELECT bool_and({grouped}), first({sql_name(name)}) FILTER (contains({sql_name(name)}, '.')) {as_text}"
        )
        ((all_grouped, value),) = self._rows(query)
        if all_grouped and value:
            problem = f"the point in {value!r} could mark decimals or thousands"
            choices = ("decimal_separator='.'", "decimal_separator=',', thousands='.'")
            raise _refusal(layout.path, self._line_of(layout, value), problem, *choices)

    def _check_numbers_in_text(self, layout: _Layout, as_text: str, name: str, given: dict[str, Any]) -> None:
        """Deal with a column of text that is mostly numbers, which would be sorted and compared as text."""
        column, path = sql_name(name), layout.path
        tests = {
            "word": f"first({column}) FILTER (NOT {_matches(name, _NUMBER)})",
            "comma": f"first({column}) FILTER (contains({column}, ','))",
            "decimal": "bool_and(" + _matches(name, r"[-+]?(0|[1-9]\d{0,14})(,\d+)?(e[-+]?\d+)?") + ")",
            "grouped": "bool_and(" + _matches(name, r"[-+]?(0|[1-9]\d{0,2}(,\d{3})*)") + ")",
        }
        found = self._each(tests, as_text)
        if found["word"] and found["word"].strip() == name and layout.options["header"]:
            line = self._line_of(layout, name)
            raise _refusal(path, line, "the header is repeated", f"types={{{_literal(name)}: 'VARCHAR'}}")
        if found["word"]:
            place = f"line {self._line_of(layout, found['word'])} has {found['word'][:50]!r}"
            self._note(f"{path}: column {name} is text, since {place}. read_csv's nullstr makes a value NULL.")
        elif found["comma"] and "decimal_separator" not in given and "thousands" not in given:
            has_points = "DOUBLE" in layout.types.values() and "decimal_separator" not in layout.options
            if layout.options["delim"] == ";" and found["decimal"] and not found["grouped"] and not has_points:
                layout.options["decimal_separator"], layout.types[name] = ",", "DOUBLE"
                return
            problem = f"the comma in {found['comma']!r} could mark decimals or thousands, or be text"
            choices = ("decimal_separator=','", "thousands=','", f"types={{{_literal(name)}: 'VARCHAR'}}")
            raise _refusal(path, self._line_of(layout, found["comma"]), problem, *choices)

    def _lines(self, path: str, options: dict[str, Any]) -> str:
        """Return a query for each line's text and number."""
        whole = {"columns": {"line": "VARCHAR"}, "delim": "", "quote": "", "escape": "", "header": False}
        plain = {**whole, "auto_detect": False, "strict_mode": False, "hive_partitioning": False}
        of_bytes = {name: options[name] for name in (*_OF_BYTES, "ignore_errors") if name in options}
        return f"{_from('read_csv', path, {**plain, **of_bytes})} WITH ORDINALITY"

    def _line_of(self, layout: _Layout, value: str) -> int:
        """Return the number of the first line below the header that has the value as a field."""
        first = layout.options["skip"] + bool(layout.options["header"]) + 1
        field = rf"(^|[^\w.]){re.escape(value.splitlines()[0])}($|[^\w.])"
        where = f"WHERE ordinality >= {first} AND regexp_matches(line, {_literal(field)})"
        found = self._rows(f"{self._lines(layout.path, layout.options)} {where} LIMIT 1")
        return int(found[0][1] if found else first)

    def _note(self, text: str) -> None:
        if text not in self._notes and len(self._notes) < _MOST_NOTES:
            self._notes.add(text)
            self._send_note(text)

    def _sniff(self, path: str, options: dict[str, Any]) -> dict[str, Any]:
        (row,) = self._rows(_from("sniff_csv", path, options))
        return {column[0]: row[at] for at, column in enumerate(self._cursor.description)}

    def _each(self, aggregates: dict[str, str], source: str) -> dict[str, Any]:
        """Compute the aggregates over `source`, and return their values under the same keys."""
        wanted = list(aggregates.values())
        batches = (wanted[at : at + _COLUMNS_AT_ONCE] for at in range(0, len(wanted), _COLUMNS_AT_ONCE))
        row = [value for batch in batches for value in self._rows(f"SELECT {', '.join(batch)} {source}")[0]]
        return {name: row[at] for at, name in enumerate(aggregates)}

    def _rows(self, query: str) -> list[Any]:
        return list(self._cursor.execute(query).fetchall())


def _require_one_line_ending(path: str, options: dict[str, Any]) -> None:
    """Refuse a file that mixes CRLF and LF, and name the line. DuckDB refuses it too, but does not say where."""
    if "strict_mode" in options or "compression" in options or path.endswith((".gz", ".zst")):
        return
    with open(path, "rb") as file:
        first, quotes = None, 0
        for number, line in enumerate(file, 1):
            quotes += line.count(b'"')
            if line.endswith(b"\n") and not quotes % 2:
                first = first or line[-2:]
                if (first == b"\r\n") != line.endswith(b"\r\n"):
                    raise _refusal(path, number, "the lines change between CRLF and LF here", "strict_mode=false")


def _fields(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter)) if len(delimiter) == 1 else line.split(delimiter)


def _titles(head: list[str], delimiter: str) -> int:
    """Count the lines above the first that has a value outside its first field. A number is no title."""
    for at, line in enumerate(head):
        if re.fullmatch(_NUMBER, line.strip(f" {delimiter}")):
            break
        if not line.startswith(("# ", "sep=")) and any(field.strip() for field in _fields(line, delimiter)[1:]):
            # Lines right below a single word are as likely the rows of a file that then gained a column.
            return 0 if at > 1 and head[0].isidentifier() and all(head[:at]) else at
    return 0


def _common_types(layouts: list[_Layout]) -> dict[str, str]:
    """Return the type that holds each column's values in all the files, by the column's name in lower case."""
    kinds: dict[str, set[str]] = {}
    for layout in layouts:
        for name, kind in layout.types.items():
            kinds.setdefault(name.lower(), set()).update({kind} - {_UNKNOWN})
    too_long = {name.lower() for layout in layouts for name in layout.too_long_for_double}
    types = {}
    for name, found in kinds.items():
        if len(found) == 1:
            (types[name],) = found
        elif found and found <= set(_NUMERIC) and not ("DOUBLE" in found and name in too_long):
            types[name] = max(found, key=_NUMERIC.index)
        else:
            types[name] = "VARCHAR"
    return types


def _refusal(path: str, line: int, problem: str, *choices: str) -> Exception:
    ways = f"read_csv({_literal(path)}, {choices[0]})" + "".join(f", or with {each}" for each in choices[1:])
    return duckdb.InvalidInputException(f"{path}, line {line}: {problem}.\nRead it with {ways}.")
