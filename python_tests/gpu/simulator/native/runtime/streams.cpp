// Streams, events, copies and graphs, by the rules for stream capture in CUDA's programming guide.
#include <cstring>
#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "runtime.h"

using CaptureId = unsigned long long;

struct Recording {
  std::vector<simulator::Work> work;
  int64_t launches = 0;
};

// CUDA's handles are pointers to these types, which its headers leave undefined.
struct CUstream_st {
  int card;
  CaptureId capture = 0;
};
struct CUevent_st {
  CaptureId capture = 0;
};
struct CUgraph_st {
  std::shared_ptr<Recording> recording;
};
struct CUgraphExec_st : CUgraph_st {};

namespace simulator {

extern "C" {
void (*simulator_on_wait)() = nullptr;
}

namespace {

struct Capture {
  std::shared_ptr<Recording> recording;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool spoilt = false;
};

auto& captures = *new std::map<CaptureId, Capture>;  // Those under way.
thread_local cudaStreamCaptureMode mode_of_thread = cudaStreamCaptureModeGlobal;
thread_local Rehearsal* rehearsal = nullptr;

bool is_default(cudaStream_t stream) {
  return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

Capture* find_capture(CaptureId id) {
  const auto held = lock();
  const auto found = captures.find(id);
  return found == captures.end() ? nullptr : &found->second;
}

Capture* capture_of(cudaStream_t stream) {
  return is_default(stream) ? nullptr : find_capture(stream->capture);
}

cudaError_t spoil(Capture& capture, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  capture.spoilt = true;
  return fail(error);
}

// For the calls that ask after the progress of work, which captured work does not have.
cudaError_t check_not_captured(Capture* capture) {
  return capture ? spoil(*capture) : check_no_capture();
}

}  // namespace

Rehearsal::Rehearsal() : outer(std::exchange(rehearsal, this)) {}
Rehearsal::~Rehearsal() { rehearsal = outer; }
Rehearsal* Rehearsal::current() { return rehearsal; }

bool is_capturing(cudaStream_t stream) { return capture_of(stream) != nullptr; }

void enqueue(cudaStream_t stream, Work work) {
  Capture* const capture = capture_of(stream);
  if (!capture) return work();
  const auto held = lock();
  capture->recording->work.push_back(std::move(work));
}

cudaError_t count_launch(cudaStream_t stream) {
  const auto held = lock();
  Capture* const capture = capture_of(stream);
  if (capture && capture->spoilt) return fail(cudaErrorStreamCaptureInvalidated);
  if (capture) ++capture->recording->launches;
  ++(capture ? simulator_counts.captured : simulator_counts.launches);
  return cudaSuccess;
}

cudaError_t count_wait() {
  ++simulator_counts.waits;
  if (simulator_on_wait) simulator_on_wait();
  return cudaSuccess;
}

cudaError_t check_no_capture() {
  if (mode_of_thread == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  const auto held = lock();
  cudaError_t error = cudaSuccess;
  for (auto& [id, capture] : captures) {
    const bool forbids = capture.thread == std::this_thread::get_id()
                             ? capture.mode != cudaStreamCaptureModeRelaxed
                             : capture.mode == cudaStreamCaptureModeGlobal &&
                                   mode_of_thread == cudaStreamCaptureModeGlobal;
    if (forbids) error = spoil(capture);
  }
  return error;
}

cudaError_t launch(cudaStream_t stream, dim3 grid, dim3 block) {
  // Nothing would compute this kernel's results, and that must not pass in silence.
  if (!rehearsal) return fail(cudaErrorNotSupported);
  if (!is_default(stream) && stream->card != current_card()) {
    return fail(cudaErrorInvalidResourceHandle);
  }
  const unsigned threads = block.x * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads ||
      threads > 1024) {
    return fail(cudaErrorInvalidConfiguration);
  }
  return count_launch(stream);
}

extern "C" {

// Streams.

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = new CUstream_st{current_card()};
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return check_not_captured(capture_of(stream)); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const cudaError_t error = cudaStreamQuery(stream);
  return error ? error : count_wait();
}

cudaError_t cudaDeviceSynchronize() {
  cudaError_t error = cudaSuccess;
  for (const auto held = lock(); auto& [id, capture] : captures) error = spoil(capture);
  return error ? error : count_wait();
}

// Events.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->capture = is_capturing(stream) ? stream->capture : 0;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return check_not_captured(find_capture(event->capture));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const cudaError_t error = cudaEventQuery(event);
  return error ? error : count_wait();
}

// There is no clock. A constant lets a benchmark's code run to its end.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

// A stream that waits for a captured event joins that capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (Capture* const capture = find_capture(event->capture)) {
    if (is_default(stream)) return spoil(*capture, cudaErrorStreamCaptureImplicit);
    stream->capture = event->capture;
  } else if (Capture* const waiting = capture_of(stream)) {
    return spoil(*waiting, cudaErrorStreamCaptureIsolation);
  }
  return cudaSuccess;
}

// Copies. A captured one keeps its addresses, and reads them again at each replay.

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyHostToDevice) {
    ++simulator_counts.uploads;
  } else if (kind == cudaMemcpyDeviceToHost) {
    ++simulator_counts.downloads;
  } else if (const cudaError_t error = count_launch(stream)) {
    return error;
  }
  // Host code may go on to read what it downloads, even in a rehearsal.
  if (!rehearsal || (kind == cudaMemcpyDeviceToHost && !is_capturing(stream))) {
    enqueue(stream, [=] { std::memmove(to, from, size); });
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  if (!rehearsal) enqueue(stream, [=] { std::memset(to, value, size); });
  return count_launch(stream);
}

// Graphs.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, mode_of_thread);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (is_default(stream)) return fail(cudaErrorStreamCaptureUnsupported);
  if (is_capturing(stream)) return fail(cudaErrorIllegalState);
  const auto held = lock();
  stream->capture = ++simulator_counts.captures;
  captures[stream->capture] = {std::make_shared<Recording>(), mode, std::this_thread::get_id()};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  if (!is_capturing(stream)) return fail(cudaErrorIllegalState);
  const Capture capture = (lock(), std::move(captures.extract(stream->capture).mapped()));
  if (capture.spoilt) return fail(cudaErrorStreamCaptureInvalidated);
  *graph = new CUgraph_st{capture.recording};
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const Capture* const capture = capture_of(stream);
  *status = !capture          ? cudaStreamCaptureStatusNone
            : capture->spoilt ? cudaStreamCaptureStatusInvalidated
                              : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     CaptureId* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t* dependencies) {
  if (id) *id = is_capturing(stream) ? stream->capture : 0;
  if (graph) *graph = nullptr;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->recording->launches;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (Capture* const capture = capture_of(stream)) return spoil(*capture);
  const Recording& recording = *executable->recording;
  ++simulator_counts.replays;
  simulator_counts.replayed += recording.launches;
  for (const Work& work : recording.work) work();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return check_no_capture();
}

}  // extern "C"
}  // namespace simulator
