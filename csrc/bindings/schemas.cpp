// Every op writes into tensors that sat_ext.ops allocates, so that running out of memory raises
// PyTorch's own error. "A number or a tensor" is a pair of arguments: the tensor wins if given.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY(sat_ext, m) {
  m.def("heap_sum_out(Tensor(a!) out, Tensor grad, SymInt sharedness, bool skip_nonfinite) -> ()");
  m.def(
      "heap_apply_out(Tensor(a!) out, Tensor x, Tensor delta, SymInt sharedness, "
      "Tensor? low_tensor, float low, Tensor? high_tensor, float high) -> ()");
  m.def(
      "sign_step_(Tensor(a!) delta, Tensor grad, "
      "Tensor? step_size_tensor, float step_size, Tensor? eps_tensor, float eps) -> ()");
  m.def("linf_clip_(Tensor(a!) delta, Tensor? eps_tensor, float eps) -> ()");
  m.def(
      "heap_step_(Tensor(a!) delta, Tensor(b!) x_adv, Tensor x, Tensor grad, SymInt sharedness, "
      "Tensor? step_size_tensor, float step_size, Tensor? eps_tensor, float eps, "
      "Tensor? low_tensor, float low, Tensor? high_tensor, float high) -> ()");
  m.def(
      "l2_move_(Tensor(a!) delta, Tensor(b!)? x_adv, Tensor(c!) workspace, Tensor? x, "
      "Tensor? grad, SymInt sharedness, Tensor? scale, "
      "Tensor? step_size_tensor, float step_size, Tensor? eps_tensor, float eps, "
      "Tensor? low_tensor, float low, Tensor? high_tensor, float high) -> ()");
  m.def(
      "capped_cross_entropy_out(Tensor(a!) loss, Tensor(b!)? grad, Tensor? upstream, "
      "Tensor logits, Tensor target, Tensor? weight, Tensor? cap_tensor, float cap, "
      "int ignore_index, float label_smoothing) -> ()");
  m.def("scale_relu_out(Tensor(a!) out, Tensor x, Tensor scale, Tensor shift) -> ()");
  m.def(
      "relu_backward_out(Tensor(a!) out, Tensor output, Tensor grad, Tensor? other, "
      "Tensor? scale) -> ()");
  m.def(
      "relu_max_pool_out(Tensor(a!) out, Tensor(b!) winners, Tensor x, "
      "int[] size, int[] stride, int[] padding) -> ()");
  m.def(
      "relu_max_pool_backward_out(Tensor(a!) out, Tensor winners, Tensor grad, "
      "int[] size, int[] stride, int[] padding) -> ()");
  m.def(
      "fold_out(Tensor(a!)[] outs, Tensor(b!)[] biases, Tensor[] weights, int[] counts, "
      "int[] ops, Tensor[] operands, float[] numbers) -> ()");
}
