#!/usr/bin/env bash
# Builds for the GPUs present, checks and tests on them, then runs the GPU benchmarks until eight
# minutes are up. It uses no network and installs nothing; docs/gpu.md lists what it needs.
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
  local code=0
  timeout --signal="${signal:-TERM}" --kill-after=5 "$2" "${@:3}" 2>&1 | tee "$out/$1.log" || code=$?
  if ((code == 124)); then
    printf '\n%s was stopped after %d s: raise LIMIT_SECONDS\n' "$1" "$2" | tee -a "$out/$1.log"
  fi
  return "$code"
}

card="$("$python" -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no CUDA device")
print(torch.cuda.get_device_name())')"
kernels=() attacks=(--compile ResNet20) # Compiling the larger models takes minutes.
if [[ $card == Simulated* ]]; then
  # This is a dry run, whose times mean nothing. The simulated GPU cannot run torch.compile's
  # kernels. It skips the attacks' arithmetic, so the sections that need values are left out.
  kernels=(--no-compile)
  attacks=(--no-compile --sections adversary libraries untuned training ablation)
fi

SAT_EXT_CUDA=1 stage build "$(left)" "$python" setup.py --quiet build_ext --inplace
stage check "$(left)" "$python" -m sat_ext info --check || status=1
# Interrupted rather than ended, pytest still prints the failures that it has met.
signal=INT stage tests $(($(left) * 2 / 3)) "$python" -m pytest -m cuda --verbose --tb=short ||
  status=1
stage kernels "$(left)" "$python" -m benchmarks.kernels --device cuda --out "$out" \
  --seconds $(($(left) / 3)) "${kernels[@]}" || status=1
# It saves each row as it comes, so running out of time (124) is no failure.
SIMULATED_DRY=1 stage attacks "$(left)" "$python" -m benchmarks.attacks --device cuda \
  --out "$out" "${attacks[@]}" || (($? == 124)) || status=1

printf '\n== results are in %s (at %d s, status %d)\n' "$out" "$SECONDS" "$status"
exit "$status"
