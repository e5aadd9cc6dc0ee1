#!/usr/bin/env bash
# Installs the checkout into .venv with the tested versions, unless that is done already.
set -euo pipefail
cd "$(dirname "$0")/.."
wanted=$(cat pyproject.toml constraints.txt | cksum)
[ "$(cat .venv/installed 2>/dev/null)" = "$wanted" ] && exit
echo "Installing into .venv; this takes a few minutes." >&2
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]' >&2
echo "$wanted" > .venv/installed
