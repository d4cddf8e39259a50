// The ways in which torch launches kernels: the runtime, the driver and cuBLAS. Functions are
// declared with only the leading arguments that they read, which the calling convention allows.
#include <string_view>

#include "runtime.h"

namespace simulator {
namespace {

constexpr int kVersion = 13000;

// nvcc turns `kernel<<<...>>>(...)` into a push of these, a pop, and a launch.
struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local Configuration pushed;

struct Blas {
  cudaStream_t stream;
  const void* workspace;
};

int launch_blas(cudaStream_t stream, const void* workspace) {
  constexpr int kExecutionFailed = 13;
  if (launch(stream)) return kExecutionFailed;
  Rehearsal::current()->workspace = workspace;
  return 0;
}

int succeed() { return 0; }

}  // namespace

#define DOES_NOTHING(name) \
  int name() { return 0; }

extern "C" {

// The runtime.

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

void** __cudaRegisterFatBinary() {
  static void* handle;
  return &handle;
}
DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaRegisterFunction)
DOES_NOTHING(__cudaRegisterVar)
DOES_NOTHING(__cudaUnregisterFatBinary)

int __cudaGetKernel(void** kernel, void* function) {
  *kernel = function;
  return 0;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared = pushed.shared_bytes;
  *stream = pushed.stream;
  return 0;
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t,
                             cudaStream_t stream) {
  return launch(stream, grid, block);
}

cudaError_t __cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t,
                               cudaStream_t stream) {
  return launch(stream, grid, block);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->stream, config->gridDim, config->blockDim);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  cudaDeviceProp card;
  if (const cudaError_t error = cudaGetDeviceProperties(&card, current_card())) return error;
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 10 * card.major + card.minor;
  attributes->maxThreadsPerBlock = card.maxThreadsPerBlock;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 4;
  return cudaSuccess;
}

// The driver. Torch uses it for contexts, and for the kernels that it compiles at run time.

DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cuModuleLoadData)
DOES_NOTHING(cuModuleGetFunction)

// The run-time compiler asks for the driver's private functions, and does without them.
int cuGetExportTable() { return cudaErrorNotSupported; }

int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }

// The package's build asks this. Finding no card, it makes portable code, which suits them all.
int cuDeviceGetCount(int* count) {
  *count = 0;
  return 0;
}

int cuCtxGetCurrent(const void** context) {
  *context = &kVersion;  // Any address will do.
  return 0;
}

int cuDevicePrimaryCtxRetain(const void** context) { return cuCtxGetCurrent(context); }

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  *active = true;
  return 0;
}

int cuGetErrorString(cudaError_t error, const char** text) {
  *text = cudaGetErrorString(error);
  return 0;
}

int cuLaunchKernel(void*, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                   unsigned z, unsigned, cudaStream_t stream) {
  return launch(stream, {grid_x, grid_y, grid_z}, {x, y, z});
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  // Torch looks up a long list at once, and needs an answer to all but the driver's log.
  const std::string_view name = symbol;
  *function = name == "cuDevicePrimaryCtxGetState"
                  ? reinterpret_cast<void*>(cuDevicePrimaryCtxGetState)
              : name.starts_with("cuLogs") ? nullptr
                                           : reinterpret_cast<void*>(succeed);
  if (result) {
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

// cuBLAS, of which only the stream and the workspace matter.

int cublasCreate_v2(Blas** handle) {
  constexpr int kNotInitialized = 1;
  if (check_no_capture()) return kNotInitialized;  // It would allocate.
  *handle = new Blas{};
  return 0;
}

int cublasLtCreate(Blas** handle) {
  *handle = new Blas{};
  return 0;
}

int cublasSetStream_v2(Blas* handle, cudaStream_t stream) {
  handle->stream = stream;
  return 0;
}

int cublasSetWorkspace_v2(Blas* handle, void* workspace) {
  handle->workspace = workspace;
  return 0;
}

#define LAUNCHES(name) \
  int name(Blas* handle) { return launch_blas(handle->stream, handle->workspace); }

LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasGemmStridedBatchedEx)

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void* workspace, size_t, cudaStream_t stream) {
  return launch_blas(stream, workspace);
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  *found = 1;
  return 0;
}

DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasGetMathMode)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasGetPointerMode_v2)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasLtMatmulDescCreate)
DOES_NOTHING(cublasLtMatmulDescDestroy)
DOES_NOTHING(cublasLtMatmulDescSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceCreate)
DOES_NOTHING(cublasLtMatmulPreferenceDestroy)
DOES_NOTHING(cublasLtMatmulPreferenceSetAttribute)
DOES_NOTHING(cublasLtMatrixLayoutCreate)
DOES_NOTHING(cublasLtMatrixLayoutDestroy)
DOES_NOTHING(cublasLtMatrixLayoutSetAttribute)

}  // extern "C"
}  // namespace simulator
