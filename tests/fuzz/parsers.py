"""Every parser of Rota's own, with sound input for it. Where a value is ever printed, that must read back."""

import gzip
import io
import json
import os
import socket
import tarfile
import tempfile
from base64 import b64encode
from contextlib import closing, suppress
from functools import partial
from importlib.resources import files
from pathlib import Path

from rota.archive.ignores import Ignores
from rota.archive.packing import walk
from rota.archive.unpacking import unpack
from rota.cli.slurm.ids import JobIds
from rota.cli.slurm.layouts import Field, Layout
from rota.client import images as client_images
from rota.client.addresses import Address
from rota.client.transport import Transport
from rota.engines.remote.connection import Ran
from rota.engines.slurm import outcomes, refusals
from rota.engines.slurm.nodes import Nodes
from rota.model import units
from rota.model.arrays import Array
from rota.model.credits import parse_credits, write_credits
from rota.model.errors import RotaError
from rota.model.gpus import GpuRequest, SlotKind
from rota.model.limits import DEFAULT, LimitSet, parse_setting
from rota.model.nodes import Spill
from rota.model.pools import Taint
from rota.model.requests import Dependencies
from rota.model.samples import Reported
from rota.model.storage.buckets import Location
from rota.model.storage.images import registry_reference
from rota.model.storage.mounts import Mount, MountKind
from rota.model.words import format_duration
from rota.node import channel
from rota.node.supervisor import metrics
from rota.server.config import read_config
from rota.server.features.manifests.formats.documents import read_documents, write_documents
from rota.server.features.manifests.formats.task_files import read_task
from rota.server.features.notifications.channels import checked_url
from rota.server.features.slurm_provisioning.hosts.accounting import read_job_records
from rota.server.features.slurm_provisioning.model import parse_targets
from rota.server.features.ssh_gateway.model import parse_keys
from rota.server.features.workflows.policy import next_time
from rota.server.runs.changes import NewTime
from rota.server.runs.submit.fields import parse_moment
from rota.server.runs.submit.parsing import Submission, read_submission
from rota.simulator.traces.files import read_trace
from rota.slurm_syntax import hostlists, logs, options
from rota.slurm_syntax import values as exports
from tests.manifests.formats import as_document, read_manifests

PARSERS = {}  # by name: a function of text, and its samples
NOW = 1_800_000_000
ENVIRONMENT = {f"V{number}": "" for number in range(30_000)}
TEMPLATES = {
    each.name.removesuffix(".yaml"): each.read_text() for each in (files("rota.cli.commands") / "templates").iterdir()
}
TASK = TEMPLATES.pop("task")


def parser(*samples):
    def add(parse):
        PARSERS[parse.__name__] = parse, samples
        return parse

    return add


def value(name, parse, write, *samples):
    def both_ways(text):
        if (read := parse(text)) is not None and write:
            try:
                assert parse(write(read)) == read
            except RotaError as error:
                raise AssertionError("what was printed is refused") from error

    PARSERS[name] = both_ways, samples


def saved(text):
    with suppress(UnicodeEncodeError):
        return text.encode(errors="surrogateescape")
    return text.encode(errors="surrogatepass")


def from_file(read, text):
    with tempfile.NamedTemporaryFile() as file:
        file.write(saved(text))
        file.flush()
        return read(file.name)


value("duration", units.parse_duration, format_duration, "1-12:00:00", "1d 12.5 hours 3s", "90", "none")
value("span", units.parse_span, None, "0010m", "1:30")
value("size", units.parse_sized, "{}B".format, "1.5 GiB", ".5t", "512M")
value("cpus", units.parse_cpus, "{}m".format, "0.5", "500m")
value("credits", parse_credits, write_credits, "$1,200.50", ".75")
value(
    "gpus",
    GpuRequest.parse,
    lambda each: f"{each.model}:{each.count}" if each.model else str(each.count),
    "A100:2",
    "2 x RTX 4090",
    "3g.40gb",
)
value("mig", partial(SlotKind.mig, "A100"), lambda kind: kind.profile, "1c.3g.40gb", "1g.10gb+me")
value("array", Array.parse, str, "0-99:10,3,200-205%4")
value("dependencies", Dependencies.parse, str, "afterok:1:2_3,after:4+5,singleton", "1?aftercorr:2_*", "1,2")
value(
    "moment",
    lambda text: parse_moment(text, NOW),
    None,
    "now + 1.5hours",
    "2030-01-20T12:34:56",
    "01/20/30 4pm",
    "1225",
)
value("new_time", NewTime.parse, None, "+30m", "-1:00")
value("spill", Spill.parse, None, "aws:30m")
value("taint", Taint.parse, str, "dedicated=ml:NoSchedule")
value("mount", partial(Mount.parse, MountKind.PATH), str, "/srv/a b/:/data/./x:ro")
value("bucket_mount", partial(Mount.parse, MountKind.BUCKET), str, "results:exp/7:/data:ro", "results/a:/b")
value("bucket_url", Location.parse, lambda location: location.url, "s3://my-bucket/a b/c/")
value("webhook", checked_url, str, "https://chat.example.org:8443/a/b?c=d")
value("image", registry_reference, None, "registry.example.org:5000/a-b/c_d.e:1.2", f"a@sha256:{'0' * 64}")
value("targets", parse_targets, ",".join, "me@gpu1:2222, gpu2.example.org")
value("hosts", hostlists.expand, hostlists.compress, "gpu[01-03,07],login r[1-2]n[8-11]", "node[1-9999]", "a1,a2")
value("job_ids", JobIds, None, "1041_[0-3,8%2],1042.batch,7_*")
value("options", lambda text: options.parse("srun", text.split(" ")), None, "-lN2 --time=1 --mem 1G -K1 --x11 -- a -b")
value(
    "log_name",
    lambda text: logs.expand(text, {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "n"}),
    None,
    "%x-%06j_%a%%",
    "a\\%j",
)
value("export", lambda text: exports.exported(text, ENVIRONMENT), None, 'ALL,A="1,2",V1,B=\'')
value(
    "ssh_keys",
    lambda text: parse_keys(text, 1, NOW),
    None,
    f"# mine\nssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI{'A' * 43} me@here\n",
)


@parser("gpueq=3/7", "gpueq=0.25", "cpus=1.5", "memory=1.5G", "gpu_hold=1h30m", "monthly_credits=1,000.5", "runs=none")
def limit(text):
    key, _, typed = text.partition("=")
    if setting := parse_setting(DEFAULT, key, typed):
        assert parse_setting(DEFAULT, key, LimitSet(DEFAULT, {key: setting}).typed()[key]) == setting


@parser("%.8i|%#j %-3i", "jobid:.8|, name")
def layout(text):
    class Given:
        def last(self, name):
            return text if (name == "format") == ("%" in text) else None

    Layout({"jobid": Field.fixed("i", "JOBID", 1), "name": Field.fixed("j", "NAME", "")}, "job").choose(Given(), "", "")


@parser(
    "#!/bin/bash -l\n#SBATCH -J 'a b' --time=1:00 -o %x.out # c\n#SBATCH --array=1-9%2 -d afterok:1\n#PBS -q x\nls\n",
    "#SBATCH -N 1-2 -n 4 --ntasks-per-node=2 --gres=gpu:a100:2 --mem-per-cpu=1G -w n[1-2] -x m[1-999]\nls\n#SBATCH\n",
    "#SBATCH --gpus-per-task=1 -G 4 --signal=B:USR1@90 --begin=now+1hour --export=ALL,A=1 -D x -H --other y\nls\n",
    "#SBATCH --mail-type=END,FAIL --mail-user=a@example.org --comment=x -C a&b --open-mode=a --mem=0 --nice=5\nls\n",
)
def script(text):
    file = {"path": "/work/job.sh", "content": b64encode(saved(text)).decode()}
    read_submission(Submission(script=file, folder="/work", slurm={}, environment={"PATH": "/bin"}))


@parser(
    "a: &x [1, {b: 'c'}, \"\\u00e9\\n\"]\nd: *x\n<<: {e: ~}\n? f\n: |\n  g\n   h\n",
    "%TAG ! tag:yaml.org,2002:s%74\n---\n- !r >-\n  a\n...\n",
)
def yaml(text):
    read_documents("a.yaml", saved(text))


@parser(*TEMPLATES.values())
def manifest(text):
    written = [as_document(each) for each in read_manifests([("a.yaml", saved(text))])]
    try:
        again = read_manifests([("a.yaml", write_documents(written).encode())])
    except RotaError as error:
        raise AssertionError("what was printed is refused") from error
    assert [as_document(each) for each in again] == written


@parser("*/15 2-4,7 1,L JAN-jun mon#2", "0 0 29 2 *", "30 2 LW * 5L", "@daily")
def cron(text):
    workflow = TEMPLATES["workflow"].replace('"30 2 * * *"', json.dumps(text))
    assert next_time(read_manifests([("a.yaml", workflow.encode())])[0].body.schedule, NOW) > NOW


@parser(
    TASK,
    "name: a\nrun: \"echo '{{ p }}' # {{q}}\"\nenvs: {A: '{{secret.B}}'}\n"
    "resources: {accelerators: {A100: 2}, memory: 4+}\n",
    "name: a\nrun: b\ngithub_repo_url: c\nparameters: {p: {type: int, default: 1e3}, q: &q [1_000, .5], r: [*q, *q]}\n",
)
def task(text):
    read_task("a.yaml", saved(text))


@parser(
    "ARG V=3.12\nFROM python:${V} AS a\n# b\nRUN c \\\n  d\nFROM a\nCOPY --from=0 --chown=1:1 /e /f\nADD g* /\n",
    'FROM scratch\nCOPY ["a b", "/c"]\nCOPY "d" e/ \\\n\n /\nHEALTHCHECK --retries=1 CMD f\n',
)
def dockerfile(text):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("a b", "d", "e", "g"):
            Path(folder, name).touch()
        client_images.context_entries(text, Path(folder))


@parser(
    'timestamp,duration,num_gpus,user\n2017-10-09 07:01:55+02:00,60.5,1,"a"\n10,1e2,2,b\n',
    "submit;runtime;cpus;timelimit\n0;1,5;2;60\n",
    "; MaxProcs: 8\n1 0 5 60 2 -1 -1 2 100 -1 1 7 3 -1 -1 -1 -1 -1\n",
    "JobID|User|Submit|Start|End|Timelimit|AllocTRES|JobName\n"
    "1|a|2024-01-01T00:00:00|1|2|1-00:00:00|cpu=2,gres/gpu:a=1|b|c\n",
)
def trace(text):
    from_file(read_trace, text)


@parser(
    '[local]\ncpus = 8\nmemory = "32G"\nsimulated_gpus = [{model = "A100", count = 2, mig = ["3g.40gb"]}]\n',
    "[local]\nlabels.a = 1\n",
    '[server]\nlisten = "[::1]:8470"\ngrace = "10s"\npublic_url = "https://a.example"\n',
    '[services]\nurl = "http://b.c:1"\n',
    '[notifications]\nsmtp = "a:25"\nsender = "a@b.example"\n[containers]\nmounts = ["/a:/b:ro"]\n',
    '[sign_on]\nissuer = "https://a.example/b"\nclient_id = "c"\nteams = {d = "e"}\n',
)
def config(text):
    read = from_file(lambda path: read_config(Path(path)), text)
    read.machine(), read.settings(Path("/home"))


@parser("*a*.py\n!/a/**/b/\n[[:digit:]a-c\\]]?\n**/a\\ \n")
def ignore_file(text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, ".gitignore").write_bytes(saved(text))
        Path(folder, *"a" * 8, "a" * 60).mkdir(parents=True)
        list(walk(folder, Ignores(folder).keep))


@parser(
    "d 5 755 0\nd/f 0 644 3 mtime=1.5 ROTA.was=x path=d/g\nl 2 777 0 linkpath=..\nl/e 0 600 0 size=0 uid=1\n",
    "s 0 644 3 GNU.sparse.map=0,3 GNU.sparse.size=9\nh 1 644 0 linkpath=s\nx x 0 3\ny L 0 3\nz S 0 3\n",
)
def upload_archive(text):
    """A line is an entry's name, type, mode, size and further headers. Damaged bytes would only fail their checksum."""
    plain = b""
    for line in text.splitlines()[:200]:
        with suppress(ValueError):
            name, kind, mode, size, *more = line.split(" ")
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.size = saved(kind)[:1] or b"0", int(mode, 8), 0
            entry.pax_headers = dict(each.split("=") for each in more)
            extended, entry.size = entry.tobuf(tarfile.PAX_FORMAT)[:-512], int(size)
            plain += extended + entry.tobuf(tarfile.GNU_FORMAT)[-512:] + b"abc".ljust(512, b"\0") * bool(entry.size)
    with tempfile.TemporaryDirectory() as top:
        os.mkdir(folder := f"{top}/inside")
        try:
            unpack(io.BytesIO(gzip.compress(plain + bytes(1024), 1)), folder, 1000)
        finally:
            assert os.listdir(top) == ["inside"]


@parser(
    'HTTP/1.1 200 OK\r\ncontent-length: 8\r\n\r\n{"a": 1}',
    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n[[\r\n2\r\n]]\r\n0\r\n\r\n",
)
def http_answer(text):
    ours, theirs = socket.socketpair()
    with theirs, closing(Transport(Address(home="/nowhere"), may_start=False)) as client:
        client._send = lambda _: None
        client._socket, client._reader = ours, io.BufferedReader(io.BytesIO(saved(text)))
        client.post("/runs")


@parser(
    "n1|gpu*|mixed|2/6/0/8|64000+|100|gpu:a100:4(S:0-1),gpu:a100_3g.40gb:2|gpu:(null):2(IDX:0,2)|a,b|none\n",
    "n2|cpu|down*|0/0/8/8|1|0|(null)|gpu:0|(null)|Not responding\n",
)
def sinfo(text):
    Nodes("far", text).inventory([])


@parser(
    "sbatch: error: invalid account\nTry x\n",
    "slurmstepd: error: *** JOB 1 ON a CANCELLED AT 2 ***\nDetected 1 oom-kill",
)
def slurm_words(text):
    assert len(refusals.refusal(Ran(1, "", text))) < 1000
    assert len(outcomes.verdict(None, True, None, text[-4096:], NOW, False).detail) < 1000


@parser('{"op": "input", "size": 3}\nabc{"op": ["signal", 15]}\n{}\n{"op')
def supervisor_messages(text):
    """Its caller hangs up at the two errors. However the bytes arrive, they are the same messages."""
    data = saved(text)
    with suppress(ValueError, RecursionError):
        whole, (first, rest) = channel.split(data), channel.split(data[: len(data) // 2])
        second, rest = channel.split(rest + data[len(data) // 2 :])
        assert repr((first + second, rest)) == repr(whole)


@parser('{"loss": 0.5, "step": 3, "a": [1], "b": "2"}', "loss=1e-3, progress=50% a=b=nan")
def metric_line(text):
    try:
        values = metrics.parse(saved(text))
    except (ValueError, OverflowError, RecursionError):  # the job is told that the line was left out
        return
    assert metrics.parse(json.dumps(values, allow_nan=False).encode()).items() <= values.items()


@parser('[1800000000.5,{"loss":0.5,"step":1}]\n[1800000001,{"loss":null,"progress":50}]\n[18')
def metric_file(text):
    reported = Reported.read([saved(text)], 10)
    json.dumps([reported.progress, dict(reported.series)], allow_nan=False)


@parser("7|1000|a|CANCELLED by 0|1|2|3|60|0:15|cpu=2,mem=1.5G,gres/gpu=1,gres/gpu:a=1|n[1-2]|b|/c/spools/1000.1|2|\n")
def sacct(text):
    assert len(read_job_records(text, "|")) <= text.count("|") // 14
