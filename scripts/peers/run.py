"""Times selfspec, transformers and llama.cpp in turns, greedy, on the same weights and prompts.

It needs Linux and the `peers` extra. After a kill, the same command resumes.
"""

import argparse
import os
import sys
from importlib.util import find_spec

from engines import ENGINES

from selfspec.errors import SelfspecError
from selfspec.host.files import user_path
from selfspec.options import DEFAULT_MODEL, check_number

ASSISTANT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", metavar="FILE", help="prompts, in the formats of `selfspec generate`")
    add("--out", type=user_path, required=True, metavar="FILE", help="JSON, saved as it goes")
    add("--model", default=DEFAULT_MODEL, help="a checkpoint or GGUF file (default: %(default)s)")
    add("--draft-models", nargs="+", default=[], metavar="GGUF", help="for llama.cpp to try")
    add("--original", metavar="NAME", help="the GGUF file's source, for transformers to quantise")
    add("--bits", type=int, choices=[8, 4], help="to which transformers quantises it")
    add("--assistant", default=ASSISTANT, help="transformers' second model (default: %(default)s)")
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES), help="default: all")
    add("--limit", type=int, metavar="N", help="use only the first N prompts")
    add("--context", type=int, metavar="N", help="lengthen each prompt to N tokens with the others")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    add("--slow-every", type=int, default=1, metavar="N", help="slow modes get every Nth prompt")
    add("--audition", type=int, default=6, metavar="N", help="prompts for choosing settings")
    add("--threads", type=int, metavar="N", help="default: all cores")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    for name in "limit", "context", "slow_every", "audition", "threads":
        check_number(name, getattr(args, name), 1)
    check_number("max_new_tokens", args.max_new_tokens, 2)
    if sys.platform != "linux":
        raise SelfspecError("peak memory is read from /proc, so this needs Linux")
    cores = len(os.sched_getaffinity(0))
    args.threads = min(args.threads or cores, cores)
    if "llama.cpp" in args.engines and not find_spec("llama_cpp"):
        raise SelfspecError("llama.cpp is missing: see docs/benchmarks.md, or set --engines")
    if bool(args.original) != bool(args.bits):
        raise SelfspecError("give --original and --bits together")
    if args.original and not (find_spec("bitsandbytes") and find_spec("torchao")):
        raise SelfspecError("--original needs bitsandbytes and torchao, from the peers extra")
    # Every worker imports this file, and llama.cpp's must not be charged for torch.
    from contest import Contest
    from report import print_table

    print_table(Contest(args).run())


if __name__ == "__main__":
    try:
        main(parse())
    except SelfspecError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
