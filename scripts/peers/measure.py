"""Measures what `bench` does not: starting, batching, prefix reuse, agreement and more.

It needs Linux. Contenders take turns, and each figure is a median over the turns.
"""

import argparse
import sys
from importlib import import_module

from selfspec.cli import output
from selfspec.errors import SelfspecError
from selfspec.host import cache
from selfspec.host.files import user_path
from selfspec.options import DEFAULT_MODEL, check_number


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="what", required=True)

    def command(name: str, meaning: str, prompts: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=meaning, description=meaning)
        if prompts:
            sub.add_argument("prompts", metavar="FILE", help="in the formats of `generate`")
        sub.add_argument("--model", default=DEFAULT_MODEL, help="default: %(default)s")
        sub.add_argument("--turns", type=int, default=5, metavar="N", help="default: %(default)s")
        sub.add_argument(
            "--max-new-tokens", type=int, default=128, metavar="N", help="default: 128"
        )
        return sub

    command("start", "a whole process's first token and peak memory, beside transformers'")
    command("batch", "the 16 shortest prompts, together and one at a time", prompts=True)
    command("prefix", "1,400 tokens that were read before and 50 new ones, beside a cold run")
    other = command("checkout", "one text at a time, beside another checkout", prompts=True)
    other.add_argument("other", type=user_path, metavar="DIR")
    command("agreement", "how often each precision and skip set is accepted, beside its cost")
    command("operations", "how many the torch backend issues, beside transformers")
    other = command("divergence", "how far quantised forms are from the model", prompts=True)
    other.add_argument("files", nargs="*", metavar="GGUF")
    meaning = "tokens, log-probabilities and memory, beside llama.cpp on the same files"
    other = commands.add_parser("files", help=meaning, description=meaning)
    other.add_argument("prompts", metavar="FILE", help="texts, in the formats of `generate`")
    other.add_argument("files", nargs="+", metavar="GGUF")
    server = command("server", "one client of the server, beside the library", prompts=True)
    server.add_argument(
        "--pauses", action="store_true", help="instead, how long heavy requests hold up its stream"
    )
    clients = command("clients", "eight clients, beside llama.cpp's server", prompts=True)
    clients.add_argument("llama_server", metavar="LLAMA_SERVER", help="--model must be a GGUF file")
    for sub in server, clients:
        sub.add_argument("--limit", type=int, default=24, metavar="N", help="default: 24 prompts")
        sub.add_argument(
            "--longest", type=int, default=10**6, metavar="N", help="prompt, in tokens"
        )
    other = command("schemas", "speed beside free text, and whether sampled replies validate")
    other.add_argument("--samples", type=int, default=200, metavar="N", help="default: 200")
    other = command("soak", "the server under mixed, cancelled and bad requests", prompts=True)
    other.add_argument("--requests", type=int, default=2000, metavar="N", help="default: 2000")
    meaning = "512 tokens of a prompt, beside llama.cpp on the same files"
    prefill = commands.add_parser("prefill", help=meaning, description=meaning)
    prefill.add_argument("files", nargs="+", metavar="GGUF")
    prefill.add_argument("--turns", type=int, default=5, metavar="N", help="default: %(default)s")
    return parser.parse_args()


if __name__ == "__main__":
    args = parse()
    try:
        for name, least in ("turns", 1), ("max_new_tokens", 2), ("limit", 1), ("requests", 1):
            check_number(name, getattr(args, name, None), least)
        found = [x.name for x in cache.items() if x.kind == "recall"]
        output.note(f"Lookup knows no earlier turn. Its libraries: {', '.join(found) or 'none'}.")
        import_module(f"measure_{args.what}").main(args)
    except SelfspecError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
