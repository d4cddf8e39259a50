"""`sat-ext info`"""

import platform
from importlib.metadata import version
from typing import Annotated

import typer


def info(
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Compare each kernel and an attack with plain PyTorch, on every device."
        ),
    ] = False,
) -> int:
    """Show what was built, and the devices that it can run on."""
    _describe()
    return _check() if check else 0


def _describe() -> None:
    import torch

    from sat_ext import ops
    from sat_ext.accelerator.selection import fast_dtype

    def precision(device: torch.device) -> str:
        return str(fast_dtype(device)).removeprefix("torch.")

    build, cpu = ops.build_info(), torch.device("cpu")
    cuda = f"built with CUDA {build.cuda_version} for {build.cuda_architectures}"
    rows = {
        "sat_ext": version("sat-ext"),
        "Python": platform.python_version(),
        "torch": f"{torch.__version__} (built against {build.torch_version})",
        "compiler": build.compiler,
        "CPU kernels": f"{build.cpu_isa}, {torch.get_num_threads()} threads, {precision(cpu)}",
        "CUDA kernels": f"none: {build.cuda_missing}" if build.cuda_missing else cuda,
    }
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        rows[f"cuda:{index}"] = (
            f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, "
            + precision(torch.device("cuda", index))
        )
    if not torch.cuda.device_count():
        rows["GPUs"] = "none"
    for name, value in rows.items():
        print(f"{name:<13} {value}")


def _check() -> int:
    import torch

    from sat_ext.ops.library import warn_if_cuda_kernels_are_missing
    from sat_ext.selfcheck import check

    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if cards:
        warn_if_cuda_kernels_are_missing()
    print()
    failures = 0
    for device in ("cpu", *cards):
        for name, passed, detail in check(torch.device(device)):
            failures += not passed
            line = f"{device:<7} {name:<23} {'ok' if passed else 'FAILED':<6} {detail}"
            print(line.rstrip(), flush=True)
    print(f"\n{failures} failed" if failures else "\nall agree with their definitions")
    return int(failures > 0)
