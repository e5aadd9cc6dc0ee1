#!/usr/bin/env bash
# Installs the checkout into .venv with the tested versions, unless that is done already.
# PYTHON names the interpreter. TORCH=cpu or TORCH=cuda chooses the build of torch on Linux.
set -euo pipefail
cd "$(dirname "$0")/.."

say() { echo "$*" >&2; }
install() { .venv/bin/python -m pip install --quiet --constraint constraints.txt "$@" >&2; }
recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2> /dev/null; }
has_pip() { .venv/bin/python -m pip --version || .venv/bin/python -m ensurepip; } &> /dev/null
finds() {
  .venv/bin/python -I -c 'import importlib.util as u, sys
sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "$@" 2> /dev/null
}

needed=(accelerate jinja2 matplotlib numba pytest safetensors tokenizers torch transformers)
# The folder is in the note because a virtual environment does not survive a move.
wanted="$(cat pyproject.toml constraints.txt | cksum) $(pwd -P)"
found=$(cat .venv/installed 2> /dev/null || true)
if [ "$found" = "$wanted" ] && finds selfspec "${needed[@]}"; then exit; fi

case "${TORCH:=$(nvidia-smi -L &> /dev/null && echo cuda || echo cpu)}" in
  cpu | cuda) ;;
  *) say "TORCH is '$TORCH'; choose cpu or cuda." && exit 2 ;;
esac

# It is made anew if it has moved, has lost packages, or cannot run pip.
if [ "$found" = "$wanted" ] || [[ "$found" == */* && "${found#* * }" != "$(pwd -P)" ]] ||
  ! recent .venv/bin/python || ! has_pip; then
  python=${PYTHON:-python3}
  if ! recent "$python"; then
    say "selfspec needs Python 3.11 or later, and $python is $("$python" -V 2> /dev/null || echo missing)."
    say "Name another one, as in: PYTHON=python3.12 scripts/setup.sh"
    exit 2
  fi
  [ ! -e .venv ] || say ".venv is broken or has moved, so it is being made again."
  "$python" -m venv --clear .venv >&2
fi

say "Installing into .venv; this takes a few minutes."
if [ "$(uname)" = Linux ] && ! finds torch; then
  if [ "$TORCH" = cuda ]; then
    say "Fetching torch with CUDA, which is several gigabytes."
  else
    # pip's own sources first, then PyTorch's. Those lack the pinned versions of other packages.
    build="$(grep '^torch==' constraints.txt)+cpu"
    if ! install --no-deps "$build" 2> /dev/null &&
      ! install --no-deps --index-url https://download.pytorch.org/whl/cpu "$build"; then
      say "There is no NVIDIA GPU here, but the CPU build of torch could not be fetched."
      say "The usual build works too, with several gigabytes of CUDA: TORCH=cuda scripts/setup.sh"
      exit 2
    fi
  fi
fi
install --editable '.[dev]'
echo "$wanted" > .venv/installed
