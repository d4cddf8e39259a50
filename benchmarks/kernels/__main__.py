import argparse
import json
import re
import time
from pathlib import Path

import torch

from ..hardware import hardware
from . import __doc__ as description
from . import report
from .cases import all_cases
from .measure import measure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), metavar="DIR")
    parser.add_argument("--only", default="", metavar="REGEX", help="cases whose name matches")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--seconds", type=float, help="start no case after this long")
    args = parser.parse_args()

    device = torch.device(args.device)
    cases = [case for case in all_cases() if re.search(args.only, str(case))]
    if not cases:
        parser.error(f"no case matches {args.only!r}; one is named '{all_cases()[0]}'")
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"kernels-{device.type}"
    results = {
        "format": 1,
        "device": device.type,
        "hardware": hardware(device),
        "torch": torch.__version__,
        "planned": len(cases),
        "rows": [],
    }
    start = time.monotonic()
    for case in cases:
        row = measure(case, device, with_compile=not args.no_compile)
        results["rows"].append(row)
        times = "  ".join(f"{name} {value:.0f}" for name, value in row["us"].items())
        print(f"{case!s:46} {report.share_of_copy(row):4.0%}  {times}", flush=True)
        path.with_suffix(".json").write_text(json.dumps(results) + "\n")
        report.write_table(results, path.with_suffix(".md"))
        if args.seconds and time.monotonic() - start > args.seconds:
            break
    report.write_plot(results, path.with_suffix(".png"))
    print(f"\n{report.target_table(results)}\nWrote {path}.json, .md and .png")


main()
