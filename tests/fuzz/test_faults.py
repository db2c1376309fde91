"""Input that is costly, easily misread, or apt to end in a traceback."""

import gzip
import io
import tarfile

import pytest

from rota.archive.unpacking import members, unpack
from rota.model.errors import BadInput, RotaError
from rota.model.requests import Dependencies
from rota.model.storage.buckets import Location
from rota.server.config import read_config
from rota.server.runs.submit.fields import one_line
from rota.simulator.traces.files import read_trace
from rota.slurm_syntax import hostlists
from tests.fuzz.damage import on_a_budget, refusal
from tests.fuzz.parsers import PARSERS, from_file

TASK = "name: a\nrun: b\nparameters:\n"
NESTED = "".join(f"  a{n + 1}: &a{n + 1} {'[' * 17}*a{n}{']' * 17}\n" for n in range(45))
OK = "HTTP/1.1 200 OK\r\n"
CASES = [
    ("hosts", f"{'n' * 50_000}[1-99999]", "at most 255 characters"),
    ("hosts", "n" * 600_000, "at most 255 characters"),
    ("export", "ALL," * 60_000, None),
    ("dependencies", ",".join(map(str, range(1001))), "at most 1,000"),
    ("ssh_keys", "ssh-" * 60_000, "not a public key"),
    ("trace", f"timestamp,duration,gpus\n0,{'1' * 60_000}x,1\n", "not a plain number"),
    ("task", f"{TASK}  a: &a {'x' * 500_000}\n  b: [{'*a,' * 15_000}]\n", "20,000 values"),
    ("task", f"{TASK}  a0: &a0 x\n{NESTED}", "deeper than the limit"),
    ("yaml", f"a: *{'b' * 5000}", "nothing above is marked"),
    ("dockerfile", f"FROM a\nCOPY{' /' * 29_000}\n", None),
    ("dockerfile", f"ARG A={'a' * 25_000}\nFROM {'$A' * 15_000}\n", None),
    ("dockerfile", f"FROM a\nCOPY {'b' * 300} /\n", None),
    ("dockerfile", f"FROM a\nCOPY {'[' * 5000} /\n", None),
    ("config", f"[local]\ncpus = {'9' * 5000}\n", "not valid TOML"),
    ("ignore_file", f"{'*a' * 30}b\n{'**/a/' * 100}b\n{'[' * 50_000}\n", None),
    ("sacct", PARSERS["sacct"][1][0].replace("1.5G", "1e999G"), None),
    ("mount", "/a:/b :rw", None),
    ("sinfo", PARSERS["sinfo"][1][0].replace("64000", "9" * 5000), None),
    ("upload_archive", f"{'a/' * 2000}b 0 644 0\n", "200 folders deep"),
    ("ignore_file", "[[:digit:]--c]", None),
    ("upload_archive", f"a x 0 {1 << 40}\n", "damaged"),
    ("upload_archive", "a 0 644 0\nb 0 644 0 size=-1536\n", "damaged"),
    ("upload_archive", f"a 0 644 3 GNU.sparse.map=0,3 GNU.sparse.size={1 << 28}\n", "damaged"),
    ("upload_archive", "a 0 644 3 GNU.sparse.map=x\n", "damaged"),
    ("upload_archive", f"a 0 644 0 mtime={'1' * 200_000}\n", "damaged"),
    ("http_answer", f"{OK}content-length: {1 << 60}\r\n\r\n", "broke"),
    ("http_answer", f"{OK}content-length: -1\r\n\r\n1", "broke"),
    ("http_answer", f"{OK}content-le", "broke"),
    ("http_answer", f"{OK}content-length: 6\r\n\r\n<html>", "may not be a Rota server"),
    ("http_answer", f"HTTP/1.1 {'9' * 3000}\r\n\r\n", "may not be a Rota server"),
    ("http_answer", f"HTTP/1.1 500 A\r\ncontent-length: 5000\r\n\r\n{'[' * 5000}", "may not be a Rota server"),
]


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize(("name", "text", "cause"), CASES, ids=[f"{case[0]}-{at}" for at, case in enumerate(CASES)])
def test_it_is_read_or_refused_by_name_at_little_cost(name, text, cause):
    message = refusal(PARSERS[name][0], text)
    assert cause in str(message) if cause else message is None


@pytest.mark.parametrize("rest", [b"", b"x" * 100, b"x" * 512 + bytes(1024)], ids=["cut", "cut-header", "bad-header"])
def test_damage_after_an_archives_first_entry_is_not_taken_for_its_end(rest):
    with pytest.raises(tarfile.ReadError):
        list(members(io.BytesIO(tarfile.TarInfo("a").tobuf() + rest)))


def test_a_chain_of_headers_is_damage(tmp_path):
    header = tarfile.TarInfo("a")
    header.type = tarfile.GNUTYPE_LONGNAME
    with pytest.raises(RotaError, match="damaged"), on_a_budget():
        unpack(io.BytesIO(gzip.compress(header.tobuf(tarfile.GNU_FORMAT) * 2000)), str(tmp_path), 1000)


def test_what_is_printed_reads_back():
    assert Dependencies.parse("1?1") == Dependencies.parse("1")
    assert Location.parse(Location.parse("s3://bucket/a /").url).prefix == "a "
    names = [f"n{10**18}", f"n{10**18 + 1}"]
    assert hostlists.expand(hostlists.compress(names)) == names


def test_a_trace_that_has_been_through_other_programs_keeps_its_jobs_and_people():
    rows = ["7.0|Jos\u00e9", "7.0|", "7.1|", "8.0|Jose\u0301", "8.batch|"]
    text = "JobID|User|Submit|ElapsedRaw|NCPUS\n" + "".join(f"{row}|0|60|1\n" for row in rows)
    assert [job.user for job in from_file(read_trace, text).jobs] == ["Jos\u00e9"] * 2


def test_pasted_text_is_taken_or_its_flaw_is_named(tmp_path):
    assert one_line("\U0001f469\u200d\U0001f527\xa0a") == "\U0001f469\u200d\U0001f527 a"
    (tmp_path / "config.toml").write_text("```toml\n[local]\n```\n")
    with pytest.raises(BadInput, match="Markdown fence"):
        read_config(tmp_path / "config.toml")
