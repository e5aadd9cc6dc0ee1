#!/usr/bin/env bash
# Sets up .venv if need be, then runs pytest in two processes, with the given arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export OMP_WAIT_POLICY=PASSIVE  # A thread that spun while idle would take the other process's core.
exec .venv/bin/python -m pytest --numprocesses 2 --dist loadfile "$@"
