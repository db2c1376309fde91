import shlex
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rota.model.errors import BadInput, TooLarge
from rota.server.runs.submit.fields import parse_moment
from rota.slurm_syntax import hostlists, logs, options
from rota.slurm_syntax.choices import Directives, split

hosts = st.builds("{}{}".format, st.sampled_from(["n", "gpu-", "r1n", "login"]), st.text("0019", max_size=3))
values = st.text(st.characters(codec="utf-8", exclude_characters="\n\\"), min_size=1)
NAMED = {"job-name": "J", "time": "t", "output": "o", "cpus-per-task": "c", "partition": "p"}


@given(st.lists(hosts))
def test_a_host_list_keeps_every_name_and_their_order(names):
    assert hostlists.expand(hostlists.compress(names)) == names


@given(st.text("n019[]-, "))
def test_any_host_list_is_read_or_refused(text):
    with suppress(BadInput):
        names = hostlists.expand(text)
        assert hostlists.expand(hostlists.compress(names)) == names


def test_host_lists_are_written_as_slurm_writes_them():
    assert hostlists.expand("r[1-2]n[08-10],x") == ["r1n08", "r1n09", "r1n10", "r2n08", "r2n09", "r2n10", "x"]
    assert hostlists.compress(["n8", "n9", "n10", "n12", "x", "m01"]) == "n[8-10,12],x,m01"
    for huge in ("n[1-999999999999]", "a[1-9999]b[1-9999]c[1-9999]", "n[1-60000],m[1-60000]"):
        with pytest.raises(TooLarge):
            hostlists.expand(huge)


@given(st.lists(st.tuples(st.sampled_from(sorted(NAMED)), values, st.integers(0, 3), st.booleans())))
def test_every_spelling_of_a_directive_reads_alike(drawn):
    text = "#!/bin/sh\n#SBATCH"
    for name, value, spelling, new_line in drawn:
        start = (f"--{name}=", f"--{name} ", f"-{NAMED[name]} ", f"-{NAMED[name]}")[spelling]
        text += f" {start}{shlex.quote(value)}" + ("\t# why\n\n# more\n#SBATCH" if new_line else "")
    found = Directives("job", text + "\ntrue\n#SBATCH --hold").options
    assert [option for _, option in found] == [(name, value) for name, value, _, _ in drawn]


@given(st.lists(st.text("-=#'\"\\ \tJtime1")))
def test_any_directive_is_read_or_its_line_is_named(lines):
    try:
        found = Directives("job", "".join(f"#SBATCH {line}\n" for line in lines)).options
    except BadInput as error:
        found = [(int(str(error).removeprefix("job, line ").partition(":")[0]), None)]
    assert all(lines[number - 1].strip() for number, _ in found)


def test_a_hash_starts_a_comment_unless_it_is_quoted_or_escaped():
    assert split(r"""a\#b "c # d" $USER e#f g""") == ["a#b", "c # d", "$USER", "e"]


def test_options_end_at_the_first_word_that_is_none():
    assert options.parse("srun", ["-lN2", "--err", "e", "-K", "--exclusive", "python", "-u"]) == (
        [("label", None), ("nodes", "2"), ("error", "e"), ("kill-on-bad-exit", None), ("exclusive", None)],
        ["python", "-u"],
    )


def test_other_schedulers_directives_count_where_they_mean_the_same():
    read = Directives("job", "#PBS -N x\n#PBS -l walltime=1:00:00\n#BSUB -q gpu")
    assert [option for _, option in read.options] == [("job-name", "x"), ("partition", "gpu")]
    assert read.warnings == ["job, line 2: this #PBS line is ignored. Write it as an #SBATCH line."]


def test_an_unknown_option_is_set_aside_without_hiding_its_neighbours():
    read = Directives("job", "#SBATCH --site-tmp 5G --gres=gpu:8 --x11 -J a --spank=b")
    assert [option for _, option in read.options] == [("gres", "gpu:8"), ("job-name", "a")]
    assert [option for _, option in read.unknown] == [("site-tmp", "5G"), ("x11", None), ("spank", "b")]


def test_log_names():
    job = {"SLURM_JOB_ID": "106", "SLURM_JOB_NAME": "50%j"}
    assert logs.expand("%6j-%A-%a-%s-%x-%q-%%", job) == "000106-106-4294967294-batch-50%j-%q-%"
    assert logs.expand("%J_%2t", job | {"SLURM_STEP_ID": "0", "SLURM_PROCID": "3"}) == "106.0_03"
    assert logs.expand(r"b\%j", job) == "b%j"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("now", "2030-01-20 14:00:00"),
        ("now+90", "2030-01-20 14:01:30"),
        ("now+2hours", "2030-01-20 16:00:00"),
        ("16:00", "2030-01-20 16:00:00"),
        ("9am", "2030-01-21 09:00:00"),
        ("4:30 PM", "2030-01-20 16:30:00"),
        ("midnight", "2030-01-21 00:00:00"),
        ("tomorrow", "2030-01-21 00:00:00"),
        ("2030-02-03", "2030-02-03 00:00:00"),
        ("2030-02-03T04:05:06", "2030-02-03 04:05:06"),
        ("02/03/30-04:05", "2030-02-03 04:05:00"),
    ],
)
def test_begin_times(text, expected):
    now = datetime(2030, 1, 20, 14, tzinfo=UTC).timestamp()
    assert parse_moment(text, now, UTC) == datetime.fromisoformat(expected + "Z").timestamp()


@pytest.mark.parametrize(
    "text",
    ["", "soon", "25:00", "2030-02-30", "now+", "9999-12-31T23:00", "0001-01-01", "now+1fortnight", "9" * 10_000],
)
def test_a_bad_begin_time_is_refused(text):
    with pytest.raises(BadInput):
        parse_moment(text, 0, UTC)
