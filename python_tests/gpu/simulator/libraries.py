"""The compiled parts of the simulator, which `run` built."""

import ctypes
import os

_runtime, _operators, KERNELS = os.environ["SIMULATED_LIBRARIES"].split(os.pathsep)
runtime = ctypes.CDLL(_runtime)
# Global, because the library of our own kernels calls into it.
operators = ctypes.CDLL(_operators, ctypes.RTLD_GLOBAL)
dry = ctypes.c_bool.in_dll(operators, "simulator_dry")
