"""`sat-ext info`"""

import platform
from importlib.metadata import version


def info() -> None:
    """Show what was built, and the devices that it can run on."""
    import torch

    from sat_ext import ops
    from sat_ext.accelerator import has_fast_bfloat16

    def precision(device: torch.device) -> str:
        return "bf16" if has_fast_bfloat16(device) else "fp32"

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
