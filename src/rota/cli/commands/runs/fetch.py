"""`rota fetch`, which downloads the outputs of a run that ran in an uploaded copy of its folder."""

from __future__ import annotations

from rota.cli.output import note, one_line, plain, print_json
from rota.client import calls, uploads
from rota.client.transport import Transport
from rota.model.errors import NotFound, RotaError
from rota.model.words import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.wire.runs import RunView, UploadView


def fetch(parser: Parser) -> int:
    parser.add_argument("id", metavar="ID", help="a run, or an array for all its tasks that have ended")
    parser.add_argument("--to", metavar="FOLDER", help="where to put them (default: here, where it was submitted)")
    parser.json_flag()
    args, transport = parser.parse(), Transport()
    run: RunView = transport.get(calls.run_path(args.id))
    tasks: list[RunView] = list(calls.history(transport, array=run["id"]))[::-1] if run["array"] else []
    files, status = [], 0
    for each in tasks or [run]:
        try:
            unpacked = uploads.fetch(transport, each, args.to)
        except NotFound as error:  # one task with no outputs does not stop the rest
            note(f"rota: {one_line(error)}")
            status = error.exit_status
            continue
        files += unpacked.files
        if unpacked.remark:
            note(unpacked.remark)
    if args.json:
        print_json(files)
    else:
        print("".join(f"{plain(name)}\n" for name in files), end="")
    if files or not status:
        note(f"Fetched {counted(len(files), 'file')}.")
    return status


def fetch_outputs(transport: Transport, run: RunView, upload: UploadView) -> bool:
    """Fetch a foreground run's outputs when it ends, and print any remark on them. Return False on failure."""
    # Any other reason has been printed already, and includes the remark.
    remark = upload["remark"] if run["reason"].startswith("Exited") else ""
    if upload["host"] and upload["kept"]:
        try:
            remark = uploads.fetch(transport, run, upload["folder"]).remark
        except (RotaError, OSError) as error:
            why = one_line(error).rstrip(".")
            note(f"rota: Its outputs could not be fetched: {why}. Try `rota fetch {run['id']}`.")
            return False
    if remark:
        note(remark)
    return True
