// Gives the CUDA operators their arithmetic.
//
// One of torch's runs in two halves. First its real host code is rehearsed, which checks, allocates
// and launches as on a card. Then the CPU's kernel computes the values at the same addresses. A
// capture records that second half. Our own operators bring their kernels, so they are only
// checked.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <random>
#include <set>

#include "runtime.h"

namespace simulator {

extern "C" {
bool simulator_dry = false;
void (*simulator_on_operator)(const char* name, int64_t launches) = nullptr;
}

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;
using Names = const std::set<std::string>;

// These launch no kernel, so the runtime alone serves them. So it does views.
Names kUnwrapped = {"empty",
                    "empty_strided",
                    "resize_",
                    "set_",
                    "record_stream",
                    "_local_scalar_dense",
                    "is_set_to",
                    "is_pinned",
                    "_pin_memory",
                    "_fused_sdp_choice",
                    "_efficientzerotensor",
                    "_use_cudnn_ctc_loss"};

// The host code of these waits for values that its kernels compute, such as the size of the
// result. It cannot be rehearsed, so the CPU does it all, for one launch and one wait.
Names kWaiting = {"nonzero",           "masked_select", "bincount", "_unique",
                  "_unique2",          "unique_dim",    "equal",    "unique_consecutive",
                  "repeat_interleave", "isin",          "histc"};

// On a card these take half precision, but work and keep their statistics in single precision.
Names kWidened = {"addmm",
                  "baddbmm",
                  "bmm",
                  "mm",
                  "convolution_backward",
                  "cudnn_convolution",
                  "cudnn_convolution_add_relu",
                  "cudnn_convolution_relu",
                  "cudnn_convolution_transpose",
                  "_conv_depthwise2d",
                  "native_batch_norm_backward",
                  "native_group_norm",
                  "native_group_norm_backward",
                  "native_layer_norm",
                  "native_layer_norm_backward",
                  "_log_softmax",
                  "_log_softmax_backward_data",
                  "_softmax",
                  "_softmax_backward_data"};

// What the dry mode skips. Integers are often indices, whose values steer the host.
constexpr int64_t kLargeFloats = 4096, kLargeIntegers = 100'000, kLargeGrid = 4096;

bool is_large(const Tensor& tensor) {
  return tensor.numel() >= (tensor.is_floating_point() ? kLargeFloats : kLargeIntegers);
}

IValue map_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList()) std::ranges::move(tensors_in(value.toListRef()), std::back_inserter(found));
  }
  return found;
}

// Hides the simulator's own work from autograd, autocast and whatever modes the program has on.
struct Unobserved {
  c10::InferenceMode inference;
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// The same memory as a CPU tensor. Like a kernel's pointer, it does not keep that memory alive.
Tensor on_host(const Tensor& tensor) {
  // A number that is passed as a CPU tensor reaches a kernel by value.
  if (!tensor.is_cuda()) {
    return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  }
  const auto options = at::TensorOptions(tensor.dtype());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  Tensor alias = at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(),
                               tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Stack on_host(const Stack& values) {
  const Unobserved unobserved;
  Stack result;
  for (const IValue& value : values) {
    result.push_back(value.isDevice() ? IValue(c10::Device(c10::kCPU))
                     : value.isGenerator()
                         ? IValue()
                         : map_tensors(value, [](auto& t) { return on_host(t); }));
  }
  return result;
}

// One call of an operator: where its tensors are, and so where its kernels must run.
struct Call {
  std::string name;
  c10::DeviceIndex card = -1;
  std::vector<const void*> addresses;
  bool large = false;

  Call(const OperatorHandle& op, const Stack& arguments) : name(op.schema().name()) {
    uses(arguments);
    for (const IValue& value : arguments) {
      if (card < 0 && value.isDevice()) card = value.toDevice().index();
    }
    if (card < 0) card = c10::cuda::current_device();
  }

  void uses(const Stack& values) {
    for (const Tensor& tensor : tensors_in(values)) {
      if (!tensor.is_cuda()) continue;
      if (card < 0) card = tensor.get_device();
      if (tensor.numel()) addresses.push_back(tensor.const_data_ptr());
      large |= is_large(tensor);
    }
  }

  cudaStream_t stream() const { return c10::cuda::getCurrentCUDAStream(card).stream(); }

  void enqueue(Work work) const {
    simulator::enqueue(stream(), [name = name, addresses = addresses, work = std::move(work)] {
      for (const void* address : addresses) {
        TORCH_CHECK(is_allocated(address),
                    "CUDA error: an illegal memory access was encountered: ", name,
                    " uses memory that has been freed");
      }
      work();
    });
  }
};

// Makes the CPU's random numbers a function of a CUDA generator's seed and offset, as a card's
// are. They are not the same numbers, but they repeat, resume and replay in the same cases.
class Draw {
 public:
  Draw(const Stack& arguments, c10::DeviceIndex card) {
    at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(card);
    for (const IValue& value : arguments) {
      if (value.isGenerator()) generator = value.toGenerator();
    }
    const c10::DeviceGuard guard(c10::Device(c10::kCUDA, card));
    state_ = at::check_generator<at::CUDAGeneratorImpl>(generator)->philox_cuda_state(0);
  }

  // Seeds the CPU's generator, until the returned guard gives it its own state back.
  auto seed_cpu() const {
    // A captured kernel reads both from memory that torch fills before each replay.
    const uint64_t seed = state_.captured_ ? *state_.seed_.ptr : state_.seed_.val;
    const uint64_t offset =
        state_.captured_ ? *state_.offset_.ptr + state_.offset_intragraph_ : state_.offset_.val;
    uint32_t mixed;
    std::seed_seq{seed, seed >> 32, offset, offset >> 32}.generate(&mixed, &mixed + 1);
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    const Tensor saved = cpu.get_state();
    cpu.set_current_seed(mixed);
    return [cpu, saved]() mutable { cpu.set_state(saved); };
  }

 private:
  at::PhiloxCudaState state_;
};

void widen(const OperatorHandle& op, Stack& arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    arguments[i] = map_tensors(arguments[i], [](const Tensor& tensor) {
      return c10::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(c10::kFloat) : tensor;
    });
    const std::string& name = op.schema().arguments()[i].name();
    if (name == "half_to_float") arguments[i] = false;
    if (name == "input_dtype") arguments[i] = arguments[0].toTensor().scalar_type();
  }
}

// The second half of one of torch's operators. Its tensors are all on the host.
struct Arithmetic {
  OperatorHandle op;
  Stack arguments, outputs;
  std::optional<Draw> draw;
  bool widened, large;

  void operator()() const {
    const Unobserved unobserved;
    if (simulator_dry && large) return skip();
    const Stack results = compute();
    for (size_t i = 0; i < outputs.size(); ++i) {
      const auto to = tensors_in(outputs[i]), from = tensors_in(results[i]);
      // Either side may leave out a result that was not asked for.
      for (size_t k = 0; k < std::min(to.size(), from.size()); ++k) {
        if (to[k].numel() == 0 || from[k].numel() == 0) continue;
        if (to[k].data_ptr() != from[k].data_ptr()) to[k].copy_(from[k].reshape(to[k].sizes()));
      }
    }
  }

  Stack compute() const {
    Stack stack = arguments;
    if (widened) widen(op, stack);
    const auto restore = c10::make_scope_exit(draw ? Work(draw->seed_cpu()) : Work([] {}));
    try {
      op.callBoxed(&stack);
    } catch (const c10::Error& error) {
      // The host code accepted the arguments, so a program cannot count on the CPU's exception.
      TORCH_CHECK(false, "CUDA error: device-side assert triggered, or the simulated GPU lacks ",
                  op.schema().name(), ": ", error.what_without_backtrace());
    }
    return stack;
  }

  // Small tensors may be labels or indices, so they must not be left holding garbage.
  void skip() const {
    if (op.schema().name() == "aten::_foreach_copy_") {
      const auto to = tensors_in(arguments[0]), from = tensors_in(arguments[1]);
      for (size_t k = 0; k < to.size(); ++k) {
        if (!is_large(to[k])) to[k].copy_(from[k]);
      }
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (op.schema().returns()[i].alias_info()) continue;
      for (const Tensor& output : tensors_in(outputs[i])) {
        if (!is_large(output)) output.zero_();
      }
    }
  }
};

// Replaces an operator's CUDA kernel, and reports the launches of each outermost call.
struct Wrapper : c10::OperatorKernel {
  c10::SafeKernelFunction real;
  std::string name;  // Without the namespace.

  Wrapper(const OperatorHandle& op, std::string name)
      : real(op.getComputedKernelForDispatchKey(DispatchKey::CUDA)), name(std::move(name)) {}

  virtual Stack run(const OperatorHandle& op, c10::DispatchKeySet keys, const Stack& arguments) = 0;

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    static thread_local int depth = 0;
    const auto launches = [] { return simulator_counts.launches + simulator_counts.captured; };
    const int64_t before = launches();
    ++depth;
    const auto leave = c10::make_scope_exit([] { --depth; });
    const Stack outputs = run(op, keys, torch::jit::pop(*stack, op.schema().arguments().size()));
    stack->insert(stack->end(), outputs.begin(), outputs.end());
    if (simulator_on_operator && depth == 1 && launches() > before) {
      simulator_on_operator(op.schema().name().c_str(), launches() - before);
    }
  }

  Stack call_real(const OperatorHandle& op, c10::DispatchKeySet keys, Stack stack) const {
    real.callBoxed(op, keys, &stack);
    return stack;
  }
};

struct Rehearsed : Wrapper {
  using Wrapper::Wrapper;

  Stack run(const OperatorHandle& op, c10::DispatchKeySet keys, const Stack& arguments) override {
    // The runtime itself copies to and from the host. Within a rehearsal, the outermost operator's
    // arithmetic covers those that it calls.
    const bool transfer =
        name == "copy_" && arguments[0].toTensor().is_cuda() != arguments[1].toTensor().is_cuda();
    if (transfer || Rehearsal::current()) return call_real(op, keys, arguments);

    Call call(op, arguments);
    std::optional<Draw> draw;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) draw.emplace(arguments, call.card);
    Stack outputs;
    {
      const Rehearsal rehearsal;
      outputs = call_real(op, keys, arguments);
      // An `out` argument may have moved when it was resized.
      call = Call(op, arguments);
      if (rehearsal.workspace) call.addresses.push_back(rehearsal.workspace);
    }
    call.uses(outputs);
    call.enqueue(Arithmetic{op, on_host(arguments), on_host(outputs), draw, kWidened.contains(name),
                            call.large});
    return outputs;
  }
};

struct Waiting : Rehearsed {
  using Rehearsed::Rehearsed;

  Stack run(const OperatorHandle& op, c10::DispatchKeySet keys, const Stack& arguments) override {
    // Told the size of its result, this one has nothing to wait for.
    if (name == "repeat_interleave" && !arguments.back().isNone()) {
      return Rehearsed::run(op, keys, arguments);
    }
    const Call call(op, arguments);
    const c10::Device device(c10::kCUDA, call.card);
    for (const Tensor& tensor : tensors_in(arguments)) {
      TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && tensor.dim() == 0),
                  "Expected all tensors to be on the same device, but found ", device, " and ",
                  tensor.device(), " in ", call.name);
    }
    C10_CUDA_CHECK(count_launch(call.stream()));
    c10::cuda::stream_synchronize(call.stream());

    Stack results = on_host(arguments);
    const bool has_out = op.schema().arguments().back().is_out();
    {
      const Unobserved unobserved;
      if (has_out) results.back() = at::empty({0}, results.back().toTensor().options());
      op.callBoxed(&results);
    }
    for (IValue& result : results) {
      result = map_tensors(result, [&](const Tensor& values) {
        const Tensor output = has_out ? arguments.back().toTensor().resize_(values.sizes())
                                      : at::empty_like(values, values.options().device(device));
        const Unobserved unobserved;
        on_host(output).copy_(values);
        return output;
      });
    }
    return results;
  }
};

// The call of one of our own operators that this thread is in.
thread_local const Call* our_call = nullptr;

struct Ours : Wrapper {
  using Wrapper::Wrapper;

  Stack run(const OperatorHandle& op, c10::DispatchKeySet keys, const Stack& arguments) override {
    const Call call(op, arguments);
    const Call* const outer = std::exchange(our_call, &call);
    const auto leave = c10::make_scope_exit([&] { our_call = outer; });
    return call_real(op, keys, arguments);
  }
};

template <class Kind>
std::unique_ptr<Wrapper> make(const OperatorHandle& op, const std::string& name) {
  return std::make_unique<Kind>(op, name);
}

void wrap(const std::string& space) {
  // Never destroyed, since that would undo the registrations.
  auto& library = *new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, 0);
  for (const c10::OperatorName& full : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(full);
    if (!op || full.getNamespace() != space) continue;
    const std::string name = full.name.substr(space.size() + 2);
    const bool is_view = std::ranges::any_of(op->schema().returns(), [](const auto& result) {
      return result.alias_info() && !result.alias_info()->isWrite();
    });
    // copy_ has one kernel for all devices, which launches without going through the dispatcher.
    const bool launches = op->hasKernelForDispatchKey(DispatchKey::CUDA) || name == "copy_";
    if (is_view || !launches || kUnwrapped.contains(name)) continue;
    auto wrapper = space != "aten"           ? make<Ours>(*op, name)
                   : kWaiting.contains(name) ? make<Waiting>(*op, name)
                                             : make<Rehearsed>(*op, name);
    library.impl(c10::toString(full).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::move(wrapper)));
  }
}

}  // namespace

// On a card, a launch on the wrong device or stream is a crash or a race. Here it is an error.
void launch_ours(void* stream, int64_t threads, bool valid_grid, Work kernel) {
  const Call& call = *our_call;
  TORCH_CHECK(current_card() == call.card, call.name, " was launched on cuda:", current_card(),
              ", but its tensors are on cuda:", int{call.card});
  TORCH_CHECK(stream == call.stream(), call.name, " was not launched on the current stream");
  C10_CUDA_CHECK(valid_grid ? count_launch(call.stream()) : cudaErrorInvalidConfiguration);
  call.enqueue([threads, kernel = std::move(kernel)] {
    if (!simulator_dry || threads < kLargeGrid) kernel();
  });
}

extern "C" void simulator_wrap_aten() { wrap("aten"); }
extern "C" void simulator_wrap_ours() { wrap("sat_ext"); }

}  // namespace simulator
