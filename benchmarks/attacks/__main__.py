import argparse
import json
import re
from pathlib import Path

import torch

from ..hardware import hardware
from . import __doc__ as description
from . import report
from .measure import peak_gflops
from .sections import SECTIONS
from .workloads import Setup


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.attacks", description=description)
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path("runs/benchmarks"), metavar="DIR")
    add("--compile", default="", metavar="REGEX", help="the work to try torch.compile on")
    add("--no-compile", action="store_true")
    add("--data", help="CIFAR-10, as `sat-ext --data` takes it; noise by default")
    add("--hardened", metavar="WEIGHTS", help="a ResNet20 after shared training; else random")
    add("--undefended", metavar="WEIGHTS", help="an ordinary ResNet20, for the strength section")
    add("--mean", type=float, nargs="+", help="where the weights do not say")
    add("--std", type=float, nargs="+")
    args = parser.parse_args()
    if (args.hardened or args.undefended) and not args.data:
        parser.error("trained weights need --data")
    return args


def main() -> None:
    args = arguments()
    device = torch.device(args.device)

    def given(*names: str) -> dict:
        return {name: getattr(args, name) for name in names if getattr(args, name)}

    def compiles(work) -> bool:
        return not args.no_compile and bool(re.search(args.compile, str(work)))

    setup = Setup(
        device, compiles, args.data, given("hardened", "undefended"), given("mean", "std")
    )
    results = {"format": 1, "hardware": hardware(device), "torch": torch.__version__}
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"attacks-{device.type}.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}
    # Sections may be run one at a time.
    results = earlier if results.items() <= earlier.items() else results | {"sections": {}}
    peaks = results.setdefault("peak GFLOP/s", {})
    for dtype in ("bfloat16", "float32"):
        peaks[dtype] = max(peaks.get(dtype, 0), peak_gflops(device, getattr(torch, dtype)))
    # The fast path does this to glibc's allocator, and it helps every contender.
    torch.empty(31 << 20, dtype=torch.uint8)

    for section in args.sections:
        rows = []
        for row in SECTIONS[section](setup):
            print(
                "  ".join(f"{key} {report.cell(value)}" for key, value in row.items()), flush=True
            )
            results["sections"][section] = rows = [*rows, row]
            path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
            path.with_suffix(".md").write_text(report.markdown(results), "utf-8")
    print(f"Wrote {path} and {path.with_suffix('.md').name}")


main()
