#!/usr/bin/env bash
# Sets up .venv if need be, then runs `python -m selfspec.generate` with the given arguments.
set -euo pipefail
root=$(dirname "$0")/..
"$root/scripts/setup.sh"
exec "$root/.venv/bin/python" -m selfspec.generate "$@"
