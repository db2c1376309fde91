"""`rota artifacts`."""

from rota.cli.display import local_time, note, plain, print_json, print_listing
from rota.cli.parsing import Parser
from rota.client.artifacts import chosen, fetch
from rota.client.transport import Transport
from rota.model.words import counted, format_size


def artifacts(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID")
    parser.add_argument("names", metavar="NAME", nargs="*", default=[], help="only these files or folders")
    parser.add_argument("--to", metavar="FOLDER", help="fetch them there, in place of files of the same names")
    parser.json_flag()
    args, transport = parser.parse_intermixed_args(parser.arguments), Transport()
    found = chosen(transport, args.id, args.names)
    if not found and not args.json:
        note(f"Run {args.id} has no artifacts. They are the files that it writes in $ROTA_OUTPUTS.")
    elif args.to is None:
        header = ["NAME", "SIZE", "MODIFIED"]
        print_listing(
            args.json, found, header, lambda it: [it["name"], format_size(it["size"]), local_time(it["modified_at"])]
        )
    else:
        paths = []
        for each in found:
            paths.append(fetch(transport, args.id, each["name"], args.to or "."))
            if not args.json:
                print(plain(paths[-1]), flush=True)
        if args.json:
            print_json(paths)
        note(f"Fetched {counted(len(paths), 'file')}, {format_size(sum(each['size'] for each in found))}.")
