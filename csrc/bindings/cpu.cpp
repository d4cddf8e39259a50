#include <torch/csrc/stable/ops.h>

#include "bindings/ops.h"
#include "cpu/threads.h"

namespace sat::cpu {

int thread_count() { return static_cast<int>(torch::stable::get_num_threads()); }

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  torch::stable::parallel_for(0, count, grain, body);
}

namespace {

struct Device {
  // CUDA tensors come here only to have their arguments checked, when their kernels are missing.
  static void run(const auto& plan, const bindings::Tensor& tensor) {
    if (tensor.is_cpu()) cpu::run(plan);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sat_ext, CPU, m) { bindings::Ops<Device>::implement(m); }

}  // namespace sat::cpu
