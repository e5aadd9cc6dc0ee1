"""`python -m selfspec.generate`"""

import sys

from selfspec.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["generate", *sys.argv[1:]]))
