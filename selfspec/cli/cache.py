"""List what selfspec has stored, with sizes, or remove what you name."""

from argparse import ArgumentParser, Namespace

from selfspec.cli import output
from selfspec.errors import SelfspecError
from selfspec.host import cache
from selfspec.host.files import cache_folder


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=["list", "remove"], default="list", help="default: list")
    add("names", nargs="*", metavar="NAME", help=f"as listed, or a kind: {', '.join(cache.KINDS)}")
    add("--json", action="store_true", help="print one JSON line for each item")


def run(args: Namespace) -> None:
    from rich.filesize import decimal

    removing = args.action == "remove"
    if removing != bool(args.names):
        raise SelfspecError("use `selfspec cache` to list, or `selfspec cache remove NAME ...`")
    items = cache.remove(args.names) if removing else cache.items()
    if args.json:
        for item in items:
            output.json_line(vars(item))
    elif items:
        rows = [(x.name, decimal(x.bytes), x.model or "-") for x in items]
        output.table([("name", "size", "model"), *rows])
    size = decimal(sum(item.bytes for item in items))
    output.note(f"Removed {size}." if removing else f"{cache_folder()} holds {size}.")
