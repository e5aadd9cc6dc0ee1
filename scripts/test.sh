#!/usr/bin/env bash
# Sets up .venv if need be, then runs pytest with the given arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/python -m pytest "$@"
