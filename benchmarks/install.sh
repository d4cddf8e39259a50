#!/usr/bin/env bash
# Times the way from a fresh clone and an empty environment to the demo's first line of output.
# The wheels are fetched beforehand, so downloads do not count. It needs 10 GB in TMPDIR.
#
#   benchmarks/install.sh [FILE]    writes FILE (default benchmarks/results/install.json)
#
# WORK names a folder to keep, so that a later run need not fetch the wheels again.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
out="$(realpath -m "${1:-$root/benchmarks/results/install.json}")"
work="${WORK:-$(mktemp -d)}"
[ -n "${WORK:-}" ] || trap 'rm -rf "$work"' EXIT
unset PYTHONPATH TORCH_CUDA_ARCH_LIST OMP_NUM_THREADS

rm -rf "$work/venv" "$work/clone" "$work/times"
git clone --quiet "$root" "$work/clone"
"${PYTHON:-python3}" -m venv "$work/venv"
source "$work/venv/bin/activate"
cd "$work/clone"

if [ ! -e "$work/wheels/complete" ]; then
  pip download --quiet --dest "$work/wheels" .
  nvcc=$(python -c 'from build_support import cuda, libtorch
print(*cuda.requirements(libtorch.find()))')
  pip download --quiet --dest "$work/wheels" setuptools ${nvcc:+"$nvcc"}
  touch "$work/wheels/complete"
  git clean --quiet -fdx
fi
export PIP_NO_INDEX=1 PIP_FIND_LINKS="$work/wheels"

# timed NAME COMMAND...: notes a command's wall, user and system seconds.
timed() {
  local TIMEFORMAT="$1 %R %U %S"
  { time "${@:2}" >"$work/$1.log" 2>&1; } 2>>"$work/times" || { tail "$work/$1.log"; exit 1; }
}

start_demo() {
  local demo
  exec 3< <(PYTHONUNBUFFERED=1 exec sat-ext demo)
  demo=$!
  read -r -u 3
  kill "$demo"
  wait "$demo" || true
}

timed install pip install --verbose -e .
timed demo_start start_demo
timed second_install pip install --verbose -e .
# What pip would spend on the dependencies for any package at all.
pip freeze --exclude-editable >"$work/dependencies.txt"
deactivate
rm -rf "$work/bare"
"${PYTHON:-python3}" -m venv "$work/bare"
timed dependencies_alone "$work/bare/bin/pip" install -r "$work/dependencies.txt"
rm -rf "$work/bare"

"$work/venv/bin/python" - "$work/times" "$out" <<'PYTHON'
import json, os, sys
from dataclasses import asdict
from importlib.metadata import version

import torch

from benchmarks.hardware import hardware
from sat_ext import ops

result = {
    "hardware": hardware(torch.device("cpu")),
    "cores": os.cpu_count(),
    "pip": version("pip"),
    "build": asdict(ops.build_info()),
    "seconds": {
        name: {"wall": round(float(wall), 1), "cpu": round(float(user) + float(system), 1)}
        for name, wall, user, system in map(str.split, open(sys.argv[1]))
    },
}
with open(sys.argv[2], "w") as file:
    print(json.dumps(result, indent=2), file=file)
PYTHON
cat "$out"
