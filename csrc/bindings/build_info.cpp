// What setup.py decided, kept beside the libraries that it describes.
#include <pybind11/pybind11.h>

#include "build_config.h"
#include "cpu/isa.h"

PYBIND11_MODULE(_build_info, m) {
  constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512"};
  m.attr("cpu_isa") = kIsaNames[static_cast<int>(sat::cpu::best_isa())];
#ifdef __clang__
  m.attr("compiler") = __VERSION__;
#else
  m.attr("compiler") = "GCC " __VERSION__;
#endif
  m.attr("torch_version") = SAT_TORCH_VERSION;
  m.attr("cuda_version") = SAT_CUDA_VERSION;
  m.attr("cuda_architectures") = SAT_CUDA_ARCHITECTURES;
  m.attr("cuda_missing") = SAT_CUDA_MISSING;
}
