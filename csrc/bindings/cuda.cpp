#include <torch/csrc/stable/accelerator.h>

#include "bindings/ops.h"

namespace sat::cuda {
namespace {

struct Device {
  static void run(const auto& plan, const bindings::Tensor& tensor) {
    const int32_t index = tensor.get_device_index();
    const torch::stable::accelerator::DeviceGuard guard(index);
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
    cuda::run(plan, stream);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sat_ext, CUDA, m) { bindings::Ops<Device>::implement(m); }

}  // namespace sat::cuda
