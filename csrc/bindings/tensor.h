// All that the ops use of PyTorch. It is LibTorch's stable ABI, so one build serves later versions.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "core/view.h"

namespace sat::bindings {

using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

inline DType dtype(const Tensor& tensor) {
  using enum torch::headeronly::ScalarType;
  switch (tensor.scalar_type()) {
    case Float: return DType::f32;
    case Double: return DType::f64;
    case Half: return DType::f16;
    case BFloat16: return DType::bf16;
    case Long: return DType::i64;
    case Int: return DType::i32;
    case Short: return DType::i16;
    case Byte: return DType::u8;
    default: return DType::other;
  }
}

inline View view(const char* name, const Tensor& tensor, const void* data) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const bool on_cpu = tensor.is_cpu();
  require(on_cpu || tensor.is_cuda(), name, " is on another kind of device than the rest");
  return {.name = name,
          .is_tensor = true,
          .data = const_cast<void*>(data),
          .dtype = dtype(tensor),
          .device = on_cpu ? -1 : tensor.get_device_index(),
          .sizes = {sizes.data(), sizes.size()},
          .strides = {strides.data(), strides.size()}};
}

inline View input(const char* name, const Tensor& tensor) {
  return view(name, tensor, tensor.const_data_ptr());
}

inline View output(const char* name, const Tensor& tensor) {
  return view(name, tensor, tensor.mutable_data_ptr());
}

inline View output(const char* name, const MaybeTensor& tensor) {
  return tensor ? output(name, *tensor) : View{name};
}

inline View input(const char* name, const MaybeTensor& tensor, double otherwise) {
  return tensor ? input(name, *tensor) : View{name, otherwise};
}

}  // namespace sat::bindings
