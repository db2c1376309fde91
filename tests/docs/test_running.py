"""Run each page's commands in order, as the admin of a new shared server."""

import re
import socket
from itertools import groupby

import pytest

from tests.docs.pages import PAGES, commands_in
from tests.support import needs
from tests.support.minio import CREDENTIALS, give_rclone
from tests.support.shared import Shared

# Lines that are parsed but not run, by reason. Each kind has tests of its own, on the machines that it needs.
ONLY_PARSED = {
    "it needs another machine": r"(ssh|https)://|--(hosts?|via|email) |^(aws|sacct|ssh gpu1) |notify test|fetch",
    "it needs a cluster or a cloud": r"--(engine|pool|spill) |pool (login|set k8s)|rota offers|kubectl|^docker ",
    "it needs a container daemon": r"project (init|launch)|--image |image update",
    "it needs a registry": r"rota registry log",
    "it changes this machine": r"pip install|server (install|upgrade|uninstall|enforce)|^(login|journal)ctl|systemd",
    "it goes on until Ctrl-C": r"rota (demo|jupyter)|tensorboard|http\.server|^ssh -L \S+ gpu1",
    "it needs a personal server beside the shared one": r"rota personal",
    "it needs a user who has been removed": r"--restore",
    "it runs tests or benchmarks": r"\./test\b|-m tests|\bbench\b|doctor --test",
    "it is for inside a job": r"ROTA_METRICS",
    "it is cut short": r"\.\.\.",
}

TEAM = "rota team add vision"
RUN = "rota submit -- sh -c 'touch $ROTA_OUTPUTS/checkpoints; sleep 1'"
# Commands that set up what a page assumes to exist.
GIVEN = {
    "docs/using/access.md": ["rota deploy thesis", "mkdir data"],
    "docs/reference/api.md": [
        "mkdir -p .local/state; ln -s $ROTA_HOME .local/state/rota",
        """ROTA_TOKEN=$(rota token create); ROTA_URL=$(rota server status --json | grep -o 'http:[^"]*')""",
    ],
    "docs/using/buckets.md": [TEAM],
    "docs/using/containers.md": ["rota deploy thesis"],
    "docs/admin/credits.md": [TEAM],
    "docs/admin/limits.md": [TEAM],
    "docs/admin/manifests.md": ["mkdir site"],
    "docs/admin/people.md": ["rota team add speech"],
    "docs/admin/pools.md": [TEAM, "rota team add speech"],
    "docs/using/query.md": [
        "rota bucket add results s3://lab-results",
        "rota submit -- sh -c 'cd $ROTA_WORKSPACE; mkdir runs; echo model,loss > big.csv; echo a,1 >> big.csv'",
        """rota query "COPY (FROM 'big.csv') TO 'runs/1.parquet'" """,
        "rota cp workspace:runs/1.parquet . && rota cp 1.parquet results:exports/2025/1.parquet",
        "rota apply -f results.yaml",
    ],
    "docs/admin/scheduling.md": [TEAM, RUN],
    "docs/admin/simulator.md": [RUN],
    "docs/using/slurm.md": [TEAM],
    "docs/using/storage.md": [
        "touch notes.md",
        TEAM,
        "rota bucket add lab-data s3://lab-results --team vision",
        RUN,
        RUN,
    ],
    "docs/using/tasks.md": ["rota submit sweep.yaml"],
    "docs/using/workflows.md": ["rota apply -f training.yaml"],
}
# Files that the pages' commands use. Each manifest on a page is also written to NAME.yaml.
FILES = {
    "train.py": "import sys\nif '--save' in sys.argv: open(sys.argv[-1] + '/model.pt', 'w')\n",
    "train.sh": "#!/bin/sh\n",
    "extract.py": "import os, sys\nif not os.path.exists(sys.argv[1]): open(sys.argv[1], 'w'); sys.exit(1)\n",
    "training.yaml": "{name: training, version: v1, type: compute, compute: {purpose: runnable}}",
    "sweep.yaml": "name: tune\nrun: echo eval/loss={{rate}} >> $ROTA_METRICS\nsweeps: {sweep_config: {rate: [1, 2]}}",
    "report.sql": "SELECT 1",
    "jobs.csv": "submit,duration,gpus\n0,60,1\n",
    "KTH-SP2.swf": "; MaxProcs: 100\n1 0 0 60 4 -1 -1 4 100 -1 1 1 1 -1 -1 -1 -1 -1\n",
    ".local/bin/nvidia-smi": "#!/bin/sh\n",
    ".local/bin/ssh": '#!/bin/sh\nexec /usr/bin/ssh -F "$HOME/.ssh/config" "$@"\n',
    "vllm": "#!/bin/sh\ncd ${0%/*}; exec python3 -m http.server -b 127.0.0.1 $PORT\n",
    "health": "",
    "v1/models": "",
}


def can_run(line):
    return not any(re.search(pattern, line) for pattern in ONLY_PARSED.values())


@pytest.fixture
def server(public_path, public_bin, unix_users, public_fork_server):
    """A shared server with an admin and one user. The pages add bob themselves."""
    server = Shared(public_path, public_bin, unix_users)
    server.fork_server = public_fork_server
    try:
        server("user", "add", server.alice.name, "--admin")
        server("user", "add", server.carol.name)
        yield server
    finally:
        server.close()


def adapted(line, server, page):
    """Rewrite a line for the test's people, machine, folders and ids. A submit also waits for its job to complete."""
    for theirs, ours in {
        r"\b(alice|bob)\b": server.bob.name,
        r"\b(ann|carol)\b": server.carol.name,
        r"(drain|resume) gpu1": rf"\1 {socket.gethostname()}",
        r"/mnt/backups/(rota-\S+)?": lambda match: "rota-*.tar.gz" if match[1] else ".",
        "/shared/vision": str(server.folder),
        r"\b(1003|1041)\b": "1000",
        r"\b1042\b": "1001" if page == "docs/using/storage.md" else "1000",
        f"^{TEAM}$": f"{TEAM}; rota user set $USER --team vision",
        r"^(rota submit|sbatch) .*": r"rota wait $(\g<0> | grep -o '[0-9]*$')",
        r"^rota secret set": r"echo value | \g<0>",
        r"^rota workflow wait .*": r"\g<0> || status=$?; test $status = 1",  # a step fails once, to be rerun
        r"^rota workflow rerun .*": r"\g<0> --wait",
        r"^curl": "curl --fail --noproxy '*'",
    }.items():
        line = re.sub(theirs, ours, line)
    return line


@needs.program("curl", "openssl", "rsync", "ssh")
@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if any(map(can_run, commands_in(text)))])
def test_a_pages_commands_work_in_order(server, page, request):
    reader, text = server.alice, PAGES[page]
    # A step or a replica has neither the reader's folder nor their PATH.
    manifests = {
        f"{name}.yaml": re.sub(r"vllm|\w+\.py", rf"{reader.folder}/\g<0>", block)
        for block, name in re.findall(r"(?ms)^```yaml\n(name: (\w+)\n.*?)^```", text)
    }
    for name, content in (FILES | manifests).items():
        (path := reader.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        path.chmod(0o755)
    server.execute("chown", "-R", f"{reader.name}:", reader.folder)
    lines = [adapted(line, server, page) for line in (*GIVEN.get(page, ()), *filter(can_run, commands_in(text)))]
    env = {"HOME": reader.folder, "PATH": f"{reader.folder}/.local/bin:{reader.env['PATH']}", "BROWSER": "true"}
    if any("s3://" in line for line in lines):
        minio, env = request.getfixturevalue("minio"), env | CREDENTIALS
        give_rclone(server.home)
        where = rf"s3://{minio.new_bucket().name}\1 --endpoint {minio.endpoint}"
        lines = [re.sub(r"s3://[\w-]+(\S*)", where, line) for line in lines]

    for as_root, some in groupby(lines, lambda line: line.startswith("sudo ")):
        script = "\n".join(line.removeprefix("sudo ") for line in some)
        (server if as_root else reader).execute("bash", "-exo", "pipefail", "-c", script, env=None if as_root else env)


def test_each_reason_to_only_parse_a_line_is_needed():
    lines = [line for text in PAGES.values() for line in commands_in(text)]
    assert all(any(re.search(pattern, line) for line in lines) for pattern in ONLY_PARSED.values())
