"""Fine-tunes an exit head; the same as `selfspec finetune`, and fit for `accelerate launch`."""

import sys

from selfspec.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["finetune", *sys.argv[1:]]))
