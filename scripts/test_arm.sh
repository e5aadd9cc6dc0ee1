#!/usr/bin/env bash
# Runs the kernel and invariance tests on an emulated Arm processor. Arguments go to pytest.
# It needs apt, pip and qemu-user, and no root. docs/platforms.md explains CPU and SOURCES.
set -euo pipefail
cd "$(dirname "$0")/.."

say() { echo "$*" >&2; }

unset NUMBA_CPU_NAME NUMBA_CPU_FEATURES PYTHONHOME PYTHONDONTWRITEBYTECODE
model=${CPU:=neoverse-n1} part=0xd0c dot=_neon features="fp asimd crc32 atomics asimdhp asimddp"
case "$CPU" in
  neoverse-n1) ;;
  cortex-a72) part=0xd08 dot=_portable features="fp asimd crc32" ;;
  apple-m1) # As on a Mac, Numba gets a name and no features.
    model=max,pauth=off,sve=off
    export NUMBA_CPU_NAME=apple-m1 NUMBA_CPU_FEATURES=
    ;;
  *) say "CPU is '$CPU'; choose neoverse-n1, cortex-a72 or apple-m1." && exit 2 ;;
esac
if ! command -v qemu-aarch64 > /dev/null; then
  say "qemu-aarch64 is missing: sudo apt-get install qemu-user"
  exit 2
fi

home=${XDG_CACHE_HOME:-$HOME/.cache}/selfspec-arm
root=$home/root site=$home/site PYTHON=${PYTHON:-python3}
arm() { qemu-aarch64 -L "$root" -cpu "$model" "$root/usr/bin/python3" -s "$@"; }

if [ ! -e "$root/unpacked" ]; then
  say "Fetching Python for Arm into $home."
  mkdir -p "$home"/apt/{lists,archives}/partial "$root"/usr/lib
  cat > "$home/apt/apt.conf" << END
#clear APT::Architectures;
#clear APT::Update;
APT { Architecture "arm64"; Architectures { "arm64"; }; Sandbox::User "$(id -un)"; };
Dir { State "$home/apt"; State::status "/dev/null"; Cache "$home/apt"; };
Debug::NoLocking "true";
${SOURCES:+Dir::Etc { SourceList \"$(realpath "$SOURCES")\"; SourceParts \"/dev/null\"; \};}
END
  apt() { apt-get -qq -c "$home/apt/apt.conf" "$@" >&2; }
  apt update || true # Some of the host's sources may have nothing for Arm.
  if ! apt install --download-only --no-install-recommends python3 libstdc++6 libgomp1; then
    say "apt could not fetch them. SOURCES may name a file of apt sources that have arm64."
    exit 2
  fi
  ln -sfn usr/lib "$root/lib"
  for package in "$home"/apt/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$root"
  done
  touch "$root/unpacked"
fi

# Later releases of torch for Arm need CUDA's libraries. Here it only computes references.
pins=$(sed 's/^torch==.*/torch==2.10.0/' constraints.txt)
install() {
  local folder=$1 wanted
  shift
  wanted=$(cksum <<< "$* $pins")
  [ "$(cat "$folder/installed" 2> /dev/null)" != "$wanted" ] || return 0
  say "Fetching packages into $folder."
  rm -rf "$folder"
  "$PYTHON" -m pip install --quiet --no-warn-conflicts --only-binary=:all: --target "$folder" \
    --constraint <(echo "$pins") "$@" >&2
  echo "$wanted" > "$folder/installed"
}
read -r version glibc < <(arm -c 'import platform as p; print(p.python_version(), p.libc_ver()[1])')
mapfile -t needed < <(sed -n '/^dependencies/,/^]/s/^ *"\([[:alnum:]_-]*\).*/\1/p' pyproject.toml |
  grep -vx -e accelerate -e torch)
mapfile -t for_arm < <(seq -f '--platform=manylinux_2_%g_aarch64' 17 "${glibc#2.}")
for_arm+=(--platform=manylinux2014_aarch64 --python-version "$version")
# pip would give torch the dependencies that it has on the host, which are gigabytes of CUDA.
install "$home/torch" "${for_arm[@]}" --no-deps accelerate torch
install "$site" "${for_arm[@]}" "${needed[@]}" networkx setuptools sympy hypothesis pytest
install "$home/host" msgspec numba numpy psutil

# LLVM and torch read this file, and older emulators would show them the host's.
mkdir -p "$root/proc"
for ((core = 0; core < $(nproc --all); core++)); do
  printf '%s\t: %s\n' processor "$core" Features "$features" "CPU implementer" 0x41 \
    "CPU architecture" 8 "CPU variant" 0x0 "CPU part" "$part" "CPU revision" 0
  echo
done > "$root/proc/cpuinfo"

export PYTHONPATH=$site:$home/torch NUMBA_CACHE_DIR=$home/numba

# Emulated, LLVM is many times slower. So the host's compiles for Arm into Numba's cache, which the
# tests find if both Pythons have the same minor version.
say "Compiling the kernels for $CPU."
read -ra target < <(arm -c 'from llvmlite import binding as b
print(b.get_process_triple(), b.get_host_cpu_name(), b.get_host_cpu_features().flatten())')
PYTHONPATH=$home/host "$PYTHON" - "${target[@]}" << 'END'
import itertools
import os
import sys

from llvmlite import binding

triple, name, features = sys.argv[1:]
os.environ.setdefault("NUMBA_CPU_NAME", name)
os.environ.setdefault("NUMBA_CPU_FEATURES", features)
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
binding.get_process_triple = binding.targets.get_default_triple = lambda: triple

from selfspec.kernels.cpu import interpreter, routines as r
from selfspec.kernels.quantized import FORMATS, GGUF_FORMATS
from selfspec.kernels.rounded import BITS

interpreter.prepare()
for kind in r.PERFORMERS:
    r.performer(kind)
for variants, loops in (
    (r.KINDS.values(), (r.tile.float_tile, r.tile.unpack_floats, r.pack_floats)),
    ([x.number for x in FORMATS], (r.integer_tile, r.unpack_integers)),
    ([x.number for x in GGUF_FORMATS.values()], [r.pack_blocks]),
    (BITS, [r.round_group]),
):
    for loop, variant in itertools.product(loops, variants):
        r.loop(loop, variant)
END

arm - "$dot" "$@" << 'END'
import sys

import pytest

from selfspec.kernels.cpu import dots, machine

found = machine.LANES, machine.TILE, machine.READS_FP16, dots.dot.__name__
if found != (4, 12, True, sys.argv[1]):
    sys.exit(f"The wrong kernels were chosen: {found}, for {sorted(machine.FEATURES)}.")
paths = "testpaths=tests/kernels tests/blocks/test_invariance.py"
sys.exit(pytest.main(["--disable-plugin-autoload", "-o", paths, *sys.argv[2:]]))
END
