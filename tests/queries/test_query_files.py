"""`rota query` gives the table that a file holds, or an error that names the line."""

import json

import pytest

from rota.server.features.queries.query_engine import Sessions, open_database
from rota.server.features.queries.query_readers import run_checked

MANY = "1,2\n" * 25_000  # more rows than DuckDB samples


@pytest.fixture
def query(tmp_path, monkeypatch):
    """Write files, run SQL as an engine does, and return each row's values as text."""
    monkeypatch.chdir(tmp_path)
    sessions = Sessions(lambda: open_database(str(tmp_path), [], 1, 1 << 30))

    def run(sql, **files):
        for name, text in files.items():
            (tmp_path / name.replace("_", ".")).write_bytes(text.encode())
        with sessions.one() as cursor:
            cursor.register("result", run_checked(cursor, sql, run.notes.append))
            cursor.execute("CREATE TABLE rows AS FROM result")
            return [list(row) for row in cursor.execute("SELECT COLUMNS(*)::VARCHAR FROM rows").fetchall()]

    run.notes = []
    return run


@pytest.mark.parametrize(
    "sql",
    [
        "FROM 'x.csv'",
        "FROM read_csv('*.csv', filename = true)",
        "CREATE VIEW v AS FROM read_csv_auto(['x.csv']); FROM v",
        "CREATE TABLE t (a TEXT, b TEXT); COPY t FROM 'x.csv' (HEADER); FROM t",
    ],
)
@pytest.mark.parametrize(
    ("text", "line"),
    [
        pytest.param("a,b\n1,2\n3,4\n5", 4, id="cut off"),
        pytest.param("a,b\n1,2\n   \n3,4\n", 3, id="spaces"),
        pytest.param("a,b\n1,2\n3,4,5\n6,7,8\n9,1,2\n", 3, id="column added"),
        pytest.param("a;b\n1;2\n3;4\n5", 4, id="semicolons cut off"),
        pytest.param('a,b\n1,"x\n2,y\n', 2, id="open quote"),
        pytest.param("a,b\n1,1/1/2026\n2,3/4/2026\n", 3, id="day or month"),
        pytest.param('a,b\nx,900\ny,"1,500"\n', 3, id="thousands commas"),
        pytest.param("a;b\nx;900\ny;1.500\n", 3, id="thousands points"),
        pytest.param("a,b\n1,2\na,b\n3,4\n", 3, id="header twice"),
        pytest.param("a,b\n1,2\r\n3,4\r\n", 2, id="line endings"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_by_its_line(query, sql, text, line):
    with pytest.raises(Exception, match=rf"(?i)line:? {line}\b"):
        query(sql, x_csv=text)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("a,b\n007,0x1F\n", [["007", "0x1F"]]),
        ("a,b\n9007199254740993,NO\n1.5,NO\n", [["9007199254740993", "NO"], ["1.5", "NO"]]),
        ("a,b\n1:30,1.2.26\n", [["1:30", "1.2.26"]]),
        ("\ufeffa;b\r\nx;1,5\r\ny;2\r\n", [["x", "1.5"], ["y", "2.0"]]),
        ("My results,\n\na,b\n1,2\n", [["1", "2"]]),
        ("a,b\n#1,2\n3,4\n#5,6\n", [["#1", "2"], ["3", "4"], ["#5", "6"]]),
        ("a,b\n'x,1\ny',2\n", [["'x", "1"], ["y'", "2"]]),
        ("a\n3/4/2026\n3/15/2026\n", [["2026-03-04"], ["2026-03-15"]]),
    ],
)
def test_values_are_read_as_written(query, text, rows):
    assert query("FROM 'x.csv'", x_csv=text) == rows


def test_a_first_line_that_could_be_data_is_refused(query):
    with pytest.raises(Exception, match="line 1: this could be the header or data"):
        query("FROM 'x.csv'", x_csv="name,2024,2025\na,1,2\n")


def test_a_type_that_changes_late_holds_every_value(query):
    assert query("SELECT max(a), max(b) FROM 'x.csv'", x_csv=f"a,b\n{MANY}1.5,n/a\n") == [["1.5", "n/a"]]
    assert "line 25002 has 'n/a'" in query.notes[0]


def test_every_column_of_a_wide_file_is_checked(query):
    text = ",".join(f"c{n}" for n in range(450)) + "\n" + "1," * 449 + "0x1F\n"
    assert query("SELECT c0 + c448, c449 FROM 'x.csv'", x_csv=text) == [["2", "0x1F"]]


def test_the_files_of_a_glob_are_joined_by_column_name(query):
    files = {"x_csv": "a,b\n1,2\n", "y_csv": "b;c;a\n0.5;x;3\n", "z_csv": ""}
    assert query("SELECT a, b, c, filename FROM '*.csv'", **files) == [
        ["1", "2.0", None, "x.csv"],
        ["3", "0.5", "x", "y.csv"],
    ]


def test_parquet_files_are_joined_by_column_name(query):
    write = "COPY (SELECT 1 a) TO 'x.parquet'; COPY (SELECT 1.5::DOUBLE a, 2 b) TO 'y.parquet';"
    assert query(f"{write} FROM '*.parquet'") == [["1.0", None], ["1.5", "2"]]


@pytest.mark.parametrize(
    ("options", "text", "rows"),
    [
        ("null_padding=true", "a,b\n1,2\n3", [["1", "2"], ["3", None]]),
        ("ignore_errors := true, sample_size=-1", "a,b\n1,2\n3", [["1", "2"]]),
        ("dateformat='%m/%d/%Y'", "a\n3/4/2026\n", [["2026-03-04"]]),
        ("header=false", "1,2\n", [["1", "2"]]),
        ("header, columns={'p': 'INT', 'q': 'BOOLEAN'}", "a,b\n007,NO\n", [["7", "false"]]),
        ("comment='#', skip=1, thousands=','", 'x,y\na,b\n#\n"1,500",2\n', [["1500", "2"]]),
    ],
)
def test_explicit_options_are_obeyed(query, options, text, rows):
    assert query(f"FROM read_csv('x.csv', {options})", x_csv=text) == rows


def test_a_file_is_read_inside_a_transaction(query):
    assert query("BEGIN; CREATE TABLE t AS FROM 'x.csv'; COMMIT; FROM t; -- ;", x_csv="a\n1\n") == [["1"]]


def test_json_lines_keep_late_keys_and_their_values(query):
    text = '{"n": 1, "day": "03-04-2026"}\n' * 25_000 + '{"n": 1.5, "late": 123456789012345678901234}\n'
    rows = query("SELECT max(n), max(day), max(late) FROM 'x.jsonl'", x_jsonl=text)
    assert rows == [["1.5", "03-04-2026", "123456789012345678901234"]]


def test_a_cut_off_json_line_is_named(query):
    with pytest.raises(Exception, match="line 4: this is not JSON"):
        query("FROM 'x.jsonl'", x_jsonl='{"a": 1}\n\n{"a": 2}\n{"a":')


def test_a_users_query_is_checked_and_its_notes_reach_them(shared):
    bob, write = (
        shared.bob,
        'cd "$ROTA_WORKSPACE"; printf "a,b\\n1,2\\n3" > cut.csv; printf "Title\\n\\na,b\\n1,2\\n" > t.csv',
    )
    bob("run", "--", "sh", "-c", write)
    assert "Line: 3" in bob("query", "FROM 'cut.csv'", status=2).stderr
    answer = bob("query", "--json", "FROM 't.csv'")
    assert json.loads(answer.stdout) == [{"a": 1, "b": 2}]
    assert "its header is on line 3" in answer.stderr
