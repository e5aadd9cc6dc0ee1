"""What was prepared or checked by other code must be prepared or checked again."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

from selfspec.host.system import is_on

OURS = "description.py", "adapters/*.py", "blocks/*.py", "kernels/**/*.py", "loading/**/*.py"
THEIRS = "gguf", "jinja2", "numba", "tokenizers", "transformers"
SKIP_CHECK = "SELFSPEC_SKIP_CHECK"


@cache
def code_version() -> str:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(" ".join(map(version, THEIRS)).encode())
    for path in sorted(path for pattern in OURS for path in package.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def skips_check() -> bool:
    return is_on(SKIP_CHECK)
