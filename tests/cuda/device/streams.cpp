// Streams, events, and the rules of graph capture from the CUDA programming guide.
#include <algorithm>
#include <map>
#include <optional>
#include <thread>

#include "device.h"

// For each stream, how many of its captured launches are known to have finished.
using Finished = std::map<cudaStream_t, long>;

// CUDA's headers leave these types undefined, so a handle can simply point at its state.
struct CUstream_st {
  int device;
};

struct CUevent_st {
  unsigned long long capture = 0;  // the id of the one that it was last recorded in, if any
  Finished finished;
};

struct CUgraph_st {
  long launches;
};

namespace simulated {
namespace {

struct Capture {
  unsigned long long id;
  std::thread::id thread;
  cudaStreamCaptureMode mode;
  cudaStream_t first;
  std::map<cudaStream_t, Finished> streams;  // the first, and those that have waited for it
  bool is_broken = false;
};

std::optional<Capture>& capture() { return state<std::optional<Capture>>(); }

thread_local auto mode_of_thread = cudaStreamCaptureModeGlobal;

int device_of(cudaStream_t stream) { return stream ? stream->device : current_device(); }

cudaError_t wait_on_host(const char* what, bool is_forbidden) {
  trace("sync", what);
  if (!is_forbidden) return sticky_error();
  return break_capture(cudaErrorStreamCaptureUnsupported, "the host waits in a capture");
}

}  // namespace

bool is_capturing(cudaStream_t stream) {
  Lock lock;
  return capture() && capture()->streams.count(stream);
}

bool capture_forbids_unsafe_calls() {
  Lock lock;
  if (!capture() || mode_of_thread == cudaStreamCaptureModeRelaxed) return false;
  if (capture()->thread == std::this_thread::get_id()) {
    return capture()->mode != cudaStreamCaptureModeRelaxed;
  }
  return capture()->mode == cudaStreamCaptureModeGlobal &&
         mode_of_thread == cudaStreamCaptureModeGlobal;
}

cudaError_t break_capture(cudaError_t error, const std::string& what) {
  Lock lock;
  if (capture()) capture()->is_broken = true;
  return fault(error, what);
}

cudaError_t enqueue(
    cudaStream_t stream, const char* kind, const std::string& name, Details details) {
  Lock lock;
  if (device_of(stream) != current_device()) {
    return fault(cudaErrorInvalidResourceHandle, "work on another GPU's stream: " + name);
  }
  if (is_capturing(stream)) {
    if (capture()->is_broken) return set_error(cudaErrorStreamCaptureInvalidated);
    capture()->streams[stream][stream]++;
  } else if (capture()) {  // CUDA would run it once now, and every replay would lack it
    fault(cudaSuccess, std::string("work escapes the capture: ") + kind + " " + name);
  }
  trace(kind, name, details);
  return sticky_error();
}

}  // namespace simulated

using namespace simulated;

extern "C" {

// Streams

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = new CUstream_st{current_device()};
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (!is_capturing(stream)) return sticky_error();
  return break_capture(cudaErrorStreamCaptureUnsupported, "a capturing stream is queried");
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return wait_on_host("stream", is_capturing(stream) || capture_forbids_unsafe_calls());
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  return wait_on_host("device", capture().has_value());
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  Lock lock;
  const bool is_external = flags & cudaEventRecordExternal;  // each replay records it anew
  if (is_external && !is_capturing(stream)) return set_error(cudaErrorIllegalState);
  const bool is_captured = is_capturing(stream) && !is_external;
  *event = is_captured ? CUevent_st{capture()->id, capture()->streams[stream]} : CUevent_st{};
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  Lock lock;
  if (!capture() || event->capture != capture()->id) {
    if (!is_capturing(stream) || flags & cudaEventWaitExternal) return cudaSuccess;
    return break_capture(cudaErrorStreamCaptureIsolation, "a capture waits for uncaptured work");
  }
  if (!stream) {
    return break_capture(cudaErrorStreamCaptureImplicit, "the default stream waits for a capture");
  }
  auto& finished = capture()->streams[stream];  // the stream joins the capture, if it has not yet
  for (const auto& [other, count] : event->finished) {
    if (stream == capture()->first && count > finished[other]) {
      trace("wait", "another stream", {{"launches", count}});
    }
    finished[other] = std::max(finished[other], count);
  }
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (event->capture) return break_capture(cudaErrorCapturedEvent, "a captured event is queried");
  if (!capture_forbids_unsafe_calls()) return sticky_error();
  return break_capture(cudaErrorStreamCaptureUnsupported, "an event is queried in a capture");
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return wait_on_host("event", event->capture || capture_forbids_unsafe_calls());
}

// Always a second, so that autotuners repeat each kernel as rarely as they can.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1000;
  return cudaSuccess;
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, mode_of_thread);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Lock lock;
  if (!stream || capture()) {
    return fault(cudaErrorStreamCaptureUnsupported, "a capture on the default stream, or a second");
  }
  static unsigned long long captures = 0;
  capture() = Capture{++captures, std::this_thread::get_id(), mode, stream, {{stream, {}}}};
  trace("capture", "begin");
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Lock lock;
  auto ended = *std::exchange(capture(), std::nullopt);
  auto error = ended.is_broken ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
  long launches = 0;
  for (auto& [other, finished] : ended.streams) {
    launches += finished[other];
    if (!error && finished[other] > ended.streams[stream][other]) {
      error = fault(cudaErrorStreamCaptureUnjoined, "a capture ends before another stream's work");
    }
  }
  *graph = error ? nullptr : new CUgraph_st{launches};
  trace("capture", error ? "failed" : "end");
  return error ? set_error(error) : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Lock lock;
  *status = !is_capturing(stream)   ? cudaStreamCaptureStatusNone
            : capture()->is_broken ? cudaStreamCaptureStatusInvalidated
                                   : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
    cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* dependencies) {
  Lock lock;
  if (id && capture()) *id = capture()->id;
  if (graph) *graph = &state<CUgraph_st>();
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->launches;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(
    cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const long launches = reinterpret_cast<cudaGraph_t>(executable)->launches;
  return enqueue(stream, "replay", "", {{"launches", launches}});
}

}  // extern "C"

SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
