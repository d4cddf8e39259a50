#!/usr/bin/env bash
# Builds for the GPUs present, runs every CUDA test, then runs the GPU benchmarks until eight
# minutes are up. Uses no network and installs nothing; docs/building.md lists what it needs.
#
#   benchmarks/gpu.sh [DIR]    results and logs go to DIR (default runs/gpu) as they come
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
mkdir -p "${1:-$root/runs/gpu}"
out="$(cd "${1:-$root/runs/gpu}" && pwd)"
cd "$root"
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
python="${PYTHON:-python3}"
limit="${LIMIT_SECONDS:-480}"
status=0

left() { echo $((limit - SECONDS > 12 ? limit - SECONDS - 10 : 2)); }

# stage NAME SECONDS COMMAND...: logs a command, and stops it when its time is up.
stage() {
  printf '\n== %s (at %d s)\n' "$1" "$SECONDS"
  timeout --kill-after=5 "$2" "${@:3}" 2>&1 | tee "$out/$1.log"
}

architectures="$("$python" -c '
import sys, torch
found = {"%d.%d" % torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
print(";".join(sorted(found)) or sys.exit(f"torch {torch.__version__} sees no CUDA device"))')"

SAT_EXT_CUDA=1 TORCH_CUDA_ARCH_LIST="$architectures" \
  stage build "$(left)" "$python" setup.py --quiet build_ext --inplace
stage tests $(($(left) * 2 / 3)) "$python" -m pytest -m cuda --verbose --tb=short || status=1
stage kernels "$(left)" "$python" -m benchmarks.kernels --device cuda --out "$out" \
  --seconds $(($(left) / 3)) || status=1
# It saves each row as it comes, so running out of time (124) is no failure. Compiling the larger
# models takes minutes, and is left to a run by hand.
stage attacks "$(left)" "$python" -m benchmarks.attacks --device cuda --out "$out" \
  --compile ResNet20 || (($? == 124)) || status=1

printf '\n== results are in %s (at %d s, status %d)\n' "$out" "$SECONDS" "$status"
exit "$status"
