"""Reading traces, as tools write them and as people save them again."""

import csv
import gzip
import io

import pytest

from rota.model.errors import BadInput, TooLarge
from rota.simulator.traces.files import MAX_LINES, MAX_TRACE, read_trace
from rota.simulator.traces.rows import Job, Trace
from tests.simulator.samples import CSV, SACCT, SWF
from tests.support import needs

NEW_YEAR = 1704067200


@pytest.fixture
def read(tmp_path):
    def read(contents):
        (tmp_path / "trace").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read_trace(str(tmp_path / "trace"))

    return read


def resaved(text, old, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(line.split(old) for line in text.splitlines())
    return out.getvalue()


def test_swf_goes_by_requested_processors_and_leaves_out_what_never_ran(read):
    trace = read(
        "; MaxProcs: 64\n"
        "1 5 0 100 8 -1 -1 6 300 -1 1 7 3 -1 -1 -1 -1 -1\n"
        "2 6 0 100 8 -1 -1 -1 -1 -1 1 7 -1 -1 -1 -1 -1 -1\n"
        "3 7 0 -1 -1 -1 -1 6 300 -1 5 7 3 -1 -1 -1 -1 -1\n"
    )
    assert trace == Trace([Job(5, 100, 6, 0, 300, "7", "3"), Job(6, 100, 8, 0, None, "7", None)], skipped=1, cpus=64)


def test_csv_is_sorted_and_a_team_stands_in_for_its_users(read):
    assert read(CSV).jobs == [
        Job(NEW_YEAR, 3600, 0, 2, None, "vision", "vision"),
        Job(NEW_YEAR + 600, 600.5, 0, 4, None, "speech", "speech"),
    ]


def test_csv_takes_other_names_and_ignores_other_columns(read):
    text = 'Job ID,Submit Time,Run Time,GPUs,CPUs,Time Limit,User,Note\n1,5,60,1,0.5,90,ann,"two,\nlines"\n'
    assert read(text).jobs == [Job(5, 60, 0.5, 1, 90, "ann")]


def test_sacct_counts_gpus_once_and_leaves_out_steps_and_unfinished_jobs(read):
    jobs = [Job(NEW_YEAR, 3600, 8, 2, 7200, "ann", "vision"), Job(NEW_YEAR + 600, 30, 1, 1, None, "bob", "speech")]
    assert read(SACCT) == Trace(jobs, skipped=2)


@pytest.mark.parametrize("sample", [SWF, CSV, SACCT], ids=["swf", "csv", "sacct"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "  \n\n").rstrip(),
        lambda text: f"```\n{text}# the end\n```\n",
        lambda text: gzip.compress(text.encode(), mtime=0),
    ],
    ids=["windows", "utf-16", "old-mac", "blank-lines", "pasted", "gzip"],
)
def test_how_a_file_was_saved_makes_no_difference(read, sample, save):
    assert read(save(sample)) == read(sample)


@pytest.mark.parametrize(
    ("sample", "changed"),
    [
        (CSV, CSV.replace(",", ";").replace(".", ",")),
        (CSV, resaved(CSV, ",", delimiter="\t", quoting=csv.QUOTE_ALL)),
        (CSV, f"Our jobs,,,,\n{CSV},,,,\n"),
        (CSV, CSV.replace(" 00:", "T01:").replace(":00,", ":00+01:00,")),
        (SACCT, resaved(SACCT, "|")),
        (SACCT, resaved(SACCT, "|", delimiter="|", quoting=csv.QUOTE_ALL)),
        (SACCT, SACCT.replace("\n", "|\n")),
        (SACCT, SACCT.replace("|train", '|"a|b')),
        (SACCT, SACCT + SACCT.splitlines()[0] + "\n||||||||\n"),
    ],
)
def test_a_table_reads_the_same_in_another_dialect(read, sample, changed):
    assert read(changed) == read(sample)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("\nhello\n", "line 2: this is not SWF"),
        (bytes(range(256)), "line 1: this is not SWF"),
        (gzip.compress(SWF.encode(), mtime=0)[:-20], "cannot be read"),
        (SWF + "\n5 40 0 10\n", "line 8: a job in SWF has 18 fields, but this has 4"),
        (SWF.replace("2500", "nan"), "line 6: the run time is 'nan'"),
        (SWF.replace("2500", "1e99"), "line 6: .* too large"),
        (SWF + "9" * 70_000, "line 7: it is longer than the limit"),
        (CSV.replace("600.5", "-1"), "line 2: .* cannot be negative"),
        (CSV.replace(",2,", ",2.5,"), "line 3: .* not a whole number"),
        (CSV.replace("2024-01-01", "01/02/2024"), "line 2: the submit time is '01/02/2024"),
        (CSV.replace("speech", '"speech'), "line 2: a quotation mark is never closed"),
        (CSV.replace("600.5", "1,600.5"), "line 2: it has 6 fields, where 5"),
        (CSV.replace("num_gpus", "size"), "line 1: a CSV trace needs the columns"),
        (CSV.replace("gpu_time", "gpus"), "line 1: more than one column could be"),
        ("timestamp;duration;num_gpus\n0;1.234;1\n", "line 2: '1.234' could be thousands or a fraction"),
        ("timestamp,duration,num_gpus\n45292.5,60,1\n", "could be seconds or a spreadsheet's days"),
        (SACCT.replace("Submit", "Eligible"), "line 1: there is no Submit column. Use `sacct"),
        (SACCT.replace("02:00:00", "soon"), "line 2: 'soon' is not a duration"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_trace_is_refused_with_its_line(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


def test_a_huge_trace_is_refused_before_it_is_parsed(read, tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(100 * MAX_TRACE)
    with pytest.raises(TooLarge, match="limit of 128M"):
        read_trace(str(tmp_path / "sparse"))
    with pytest.raises(TooLarge, match="limit of 128M"):
        read(gzip.compress(bytes(1 << 20), mtime=0) * 1000)
    with pytest.raises(TooLarge, match="limit of 1,000,000 lines"):
        read(SWF + "not reached\n" * MAX_LINES)


@pytest.mark.not_quick
@pytest.mark.parametrize("name", ["sonar-2024.txt", "sonar-2025-gpu.txt"])
def test_real_sacct_output_without_a_header_gives_each_job_that_ended(name):
    path = needs.data(f"sacct/{name}")
    jobs = [row for line in path.read_text().splitlines() if "." not in (row := line.split("|"))[0]]
    ended = [row for row in jobs if row[5][:2] == row[6][:2] == "20"]
    trace = read_trace(str(path))
    assert sorted(job.duration for job in trace.jobs) == sorted(int(row[12]) for row in ended)
    assert trace.skipped == len(jobs) - len(ended)
