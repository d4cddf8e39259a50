// The cards, their memory, and errors.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "runtime.h"

namespace simulator {
namespace {

struct Card {
  std::string name;
  int capability, multiprocessors;
  int64_t total_bytes, free_bytes;
};

struct Block {
  size_t size;
  int card;  // kPinned for the host's page-locked memory.
};
constexpr int kPinned = -1;

// These are never destroyed, because torch still frees memory while the process exits.
auto& cards = *new std::vector<Card>;
auto& blocks = *new std::map<const char*, Block>;
int64_t reserved_bytes = 0;

thread_local int card_of_thread = 0;
thread_local cudaError_t last_error = cudaSuccess;

bool exists(int card) { return card >= 0 && card < std::ssize(cards); }

const Block* block_at(const void* address) {
  auto found = blocks.upper_bound(static_cast<const char*>(address));
  if (found == blocks.begin()) return nullptr;
  --found;
  return address < found->first + found->second.size ? &found->second : nullptr;
}

// Pages cost nothing until they are written, so a card may be larger than the host's memory.
void* map_pages(void* address, size_t size, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  return mmap(address, size, protection, flags, -1, 0);
}

}  // namespace

Counts simulator_counts;

std::unique_lock<std::recursive_mutex> lock() {
  static auto& mutex = *new std::recursive_mutex;
  return std::unique_lock(mutex);
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

int current_card() { return card_of_thread; }

bool is_allocated(const void* address) {
  const auto held = lock();
  return block_at(address) != nullptr;
}

extern "C" {

// For Python.

void simulator_add_card(const char* name, int capability, int multiprocessors, int64_t bytes) {
  cards.push_back({name, capability, multiprocessors, bytes, bytes});
}

void simulator_occupy(int card, int64_t bytes) { cards.at(card).free_bytes -= bytes; }

void simulator_reset_peak() { simulator_counts.peak_bytes = reserved_bytes; }

// Cards.

cudaError_t cudaGetDeviceCount(int* count) {
  *count = cards.size();
  return cards.empty() ? fail(cudaErrorNoDevice) : cudaSuccess;
}

cudaError_t cudaGetDevice(int* card) {
  *card = card_of_thread;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int card) {
  if (!exists(card)) return fail(cudaErrorInvalidDevice);
  card_of_thread = card;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  if (!exists(index)) return fail(cudaErrorInvalidDevice);
  const Card& card = cards[index];
  cudaDeviceProp& p = *properties = {};
  card.name.copy(p.name, sizeof p.name - 1);
  p.major = card.capability / 10;
  p.minor = card.capability % 10;
  p.totalGlobalMem = card.total_bytes;
  p.multiProcessorCount = card.multiprocessors;
  // The rest only shapes the grids of torch's kernels, so one set of values serves every card.
  p.warpSize = p.maxBlocksPerMultiProcessor = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 64 << 10;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.l2CacheSize = 4 << 20;
  p.memoryBusWidth = 256;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int card) {
  cudaDeviceProp p;
  if (const cudaError_t error = cudaGetDeviceProperties(&p, card)) return error;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = p.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = p.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = p.multiProcessorCount; break;
    case cudaDevAttrWarpSize: *value = p.warpSize; break;
    case cudaDevAttrMaxGridDimX: *value = p.maxGridSize[0]; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = p.maxThreadsPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = p.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = p.sharedMemPerBlockOptin; break;
    default: *value = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = false;
  return cudaSuccess;
}

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = cards[card_of_thread].free_bytes;
  *total = cards[card_of_thread].total_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t size) {
  if (const cudaError_t error = check_no_capture()) return error;
  const auto held = lock();
  Card& card = cards[card_of_thread];
  if (std::cmp_greater(size, card.free_bytes)) return fail(cudaErrorMemoryAllocation);
  void* const pages = map_pages(nullptr, size, PROT_READ | PROT_WRITE);
  if (pages == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  blocks[static_cast<char*>(*address = pages)] = {size, card_of_thread};
  card.free_bytes -= size;
  reserved_bytes += size;
  ++simulator_counts.allocations;
  simulator_counts.peak_bytes = std::max(simulator_counts.peak_bytes, reserved_bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  if (!address) return cudaSuccess;
  if (const cudaError_t error = check_no_capture()) return error;
  const auto held = lock();
  const auto freed = blocks.extract(static_cast<char*>(address));
  if (!freed) return fail(cudaErrorInvalidValue);
  const auto [size, card] = freed.mapped();
  // The addresses stay taken and unreadable, so that a later use of them cannot go unnoticed.
  map_pages(address, size, PROT_NONE);
  cards[card].free_bytes += size;
  reserved_bytes -= size;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  if (const cudaError_t error = check_no_capture()) return error;
  if (posix_memalign(address, 4096, size)) return fail(cudaErrorMemoryAllocation);
  const auto held = lock();
  blocks[static_cast<char*>(*address)] = {size, kPinned};
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  const auto held = lock();
  blocks.erase(static_cast<char*>(address));
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const auto held = lock();
  *attributes = {};
  if (const Block* block = block_at(address)) {
    attributes->type = block->card == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(block->card, 0);
    attributes->devicePointer = attributes->hostPointer = const_cast<void*>(address);
  }
  return cudaSuccess;
}

// Errors.

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorIllegalState: return "the operation cannot be performed in the present state";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureIsolation:
      return "dependency created on uncaptured work in another stream";
    case cudaErrorStreamCaptureImplicit:
      return "operation would make the legacy stream depend on a capturing blocking stream";
    case cudaErrorNotSupported: return "the simulated GPU cannot compute this kernel";
    // What is not defined here reaches the real runtime, which finds no driver.
    default: return "the simulated GPU lacks a function of the CUDA runtime";
  }
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

}  // extern "C"
}  // namespace simulator
