// Streams, events, and graphs, with CUDA's rules for capture.
#include <chrono>
#include <map>
#include <thread>

#include "null.h"

namespace {

// A graph has a lane for each stream that took part in its capture. The first is the one that began it.
struct Graph {
    std::vector<std::unique_ptr<Lane>> lanes;
    std::vector<std::pair<Lane*, Operation>> nodes;
    std::vector<std::shared_ptr<void>> resources;
};
using GraphHandle = std::shared_ptr<Graph>;

struct Capture {
    GraphHandle graph = std::make_shared<Graph>();
    unsigned long long id;
    cudaStreamCaptureMode mode;
    std::thread::id thread = std::this_thread::get_id();
    void* origin;
    bool invalidated = false;
};

struct Stream {
    Lane lane;
    int device = -1;
    bool after_transfer = false;
    Lane* in_graph = nullptr;  // While it is being captured.
    Position captured;         // Counts the launches captured so far, to find a stream that is never joined.
};

struct Event {
    int device;
    std::shared_ptr<Position> position = std::make_shared<Position>();
    // If it was last recorded in a capture: which, and where each replay puts it.
    unsigned long long capture = 0;
    std::shared_ptr<Position> in_graph;
    Position captured;
    double in_flight_until = 0;  // By the wall's clock, if it was recorded after a transfer.
};

auto& streams = forever<std::map<void*, Stream>>();
Position& host = forever<Position>();  // What the host has waited for.
Capture* capture = nullptr;
bool stalled = false, host_paused = false;
double paused_at = 0, skew = 0;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local bool launches_work = false;

double wall_time() {
    return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double host_time() { return (host_paused ? paused_at : wall_time()) + skew; }

// The host never really waits: its clock jumps ahead instead.
void wait_on_host(const Position& position) {
    host.join(position);
    skew += std::max(0.0, position.time - host_time());
}

cudaError_t invalidate(cudaError_t error) {
    capture->invalidated = true;
    return failure(error);
}

void enter_capture(Stream& stream) {
    stream.in_graph = capture->graph->lanes.emplace_back(std::make_unique<Lane>()).get();
    stream.captured = {};
}

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

cudaError_t check_readable(const Event& event) {
    use_device();
    if (!event.capture) return check_allowed_in_capture();
    bool ongoing = capture && capture->id == event.capture;
    return ongoing ? invalidate(cudaErrorCapturedEvent) : failure(cudaErrorInvalidValue);
}

}  // namespace

void Position::join(const Position& other) {
    if (ticks.size() < other.ticks.size()) ticks.resize(other.ticks.size());
    for (size_t i = 0; i < other.ticks.size(); i++) ticks[i] = std::max(ticks[i], other.ticks[i]);
    time = std::max(time, other.time);
}

bool Position::has_passed(const Position& other) const {
    for (size_t lane = 0; lane < other.ticks.size(); lane++) {
        if (tick_of(lane) < other.ticks[lane]) return false;
    }
    return time >= other.time;
}

Lane::Lane() {
    static size_t lanes = 0;
    id = lanes++;
}

long Lane::tick() {
    if (ticks.size() <= id) ticks.resize(id + 1);
    return ++ticks[id];
}

void enqueue(void* handle, Operation operation) {
    LOCKED;
    Stream& stream = streams[handle];
    if (stream.in_graph) {
        capture->graph->nodes.emplace_back(stream.in_graph, std::move(operation));
        return;
    }
    host.time = host_time();
    stream.lane.join(host);
    operation(stream.lane);
}

void launch(void* handle, const char* kind, Operation operation) {
    constexpr double gap_between_kernels = 1500;
    LOCKED;
    Stream& stream = streams[handle];
    int device = use_device();
    if (stream.device >= 0 && stream.device != device) fault(std::string(kind) + " on another device's stream");
    if (stream.in_graph) {
        stream.captured.ticks.resize(std::max(stream.captured.ticks.size(), stream.lane.id + 1));
        stream.captured.ticks[stream.lane.id]++;
    } else if (capture && launches_work) {
        fault(std::string(kind) + " outside the capture that is going on, so no replay will have it");
    }
    launches_work = true;
    stream.after_transfer = false;
    count(kind);
    enqueue(handle, [operation = std::move(operation)](Lane& lane) {
        lane.time += gap_between_kernels;
        if (operation) operation(lane);
    });
}

void keep_in_graph(void* stream, std::shared_ptr<void> resource) {
    if (streams[stream].in_graph) capture->graph->resources.push_back(std::move(resource));
}

void ends_with_transfer(void* stream) { streams[stream].after_transfer = true; }

bool is_stalled() { return stalled; }

void wait_for_device() {
    for (auto& [_, stream] : streams) wait_on_host(stream.lane);
}

cudaError_t check_allowed_in_capture() {
    if (!capture || capture->mode == cudaStreamCaptureModeRelaxed || thread_mode == cudaStreamCaptureModeRelaxed) {
        return cudaSuccess;
    }
    bool global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    bool forbidden = global || capture->thread == std::this_thread::get_id();
    return forbidden ? invalidate(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

// For Python

EXPORT void null_spend(void* stream, double nanoseconds) {
    enqueue(stream, [=](Lane& lane) { lane.time += nanoseconds; });
}

// While it is paused the host takes no time, so that the device's clock shows only what the device does.
EXPORT void null_pause_host(bool on) {
    LOCKED;
    double now = host_time();
    host_paused = on;
    paused_at = wall_time();
    skew = now - paused_at;
}

EXPORT double null_waited(void* stream) {
    LOCKED;
    return streams[stream].lane.waited;
}

EXPORT void null_stall(bool on) { stalled = on; }

// Streams

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int) {
    LOCKED;
    *handle = reinterpret_cast<cudaStream_t>(new char);
    streams[*handle].device = use_device();
    return cudaSuccess;
}

EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
    return cudaStreamCreateWithPriority(handle, flags, 0);
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    LOCKED;
    use_device();
    count("host sync");
    if (streams[handle].in_graph) return invalidate(cudaErrorStreamCaptureUnsupported);
    if (cudaError_t error = check_allowed_in_capture()) return error;
    wait_on_host(streams[handle].lane);
    return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceSynchronize() {
    LOCKED;
    use_device();
    count("host sync");
    if (capture) return invalidate(cudaErrorStreamCaptureUnsupported);
    wait_for_device();
    return cudaSuccess;
}

// Events

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
    *handle = reinterpret_cast<cudaEvent_t>(new Event{use_device()});
    return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t handle) {
    LOCKED;
    delete &event_of(handle);
    return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t on, unsigned flags) {
    LOCKED;
    Event& event = event_of(handle);
    Stream& stream = streams[on];
    if (event.device != use_device()) fault("an event was recorded on another device");
    event.in_flight_until = stream.after_transfer ? wall_time() + 1e9 : 0;
    event.capture = stream.in_graph && !(flags & cudaEventRecordExternal) ? capture->id : 0;
    if (event.capture) {
        event.in_graph = std::make_shared<Position>();
        event.captured = stream.captured;
    }
    enqueue(on, [position = event.capture ? event.in_graph : event.position](Lane& lane) { *position = lane; });
    return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
    return cudaEventRecordWithFlags(handle, on, 0);
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t on, cudaEvent_t handle, unsigned flags) {
    LOCKED;
    use_device();
    Event& event = event_of(handle);
    Stream& stream = streams[on];
    bool external = flags & cudaEventWaitExternal;
    if (external && !stream.in_graph) return failure(cudaErrorIllegalState);
    if (event.capture) {
        if (!capture || capture->id != event.capture) return failure(cudaErrorInvalidValue);
        if (!on) return invalidate(cudaErrorStreamCaptureImplicit);  // The legacy stream can't join a capture.
        if (!stream.in_graph) enter_capture(stream);
        stream.captured.join(event.captured);
    } else if (stream.in_graph && !external) {
        return invalidate(cudaErrorStreamCaptureIsolation);
    }
    enqueue(on, [position = event.capture ? event.in_graph : event.position](Lane& lane) {
        lane.waited += std::max(0.0, position->time - lane.time);
        lane.join(*position);
    });
    return cudaSuccess;
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t handle) {
    LOCKED;
    if (cudaError_t error = check_readable(event_of(handle))) return error;
    if (stalled) return cudaErrorNotReady;
    // What a watchdog learns orders nothing that other threads launch.
    if (!launches_work) return cudaSuccess;
    // torch's NCCL back end of 2.15 asks after its transfers, and waits for none that has ended. If all ended at once,
    // none could race or take time.
    const Event& event = event_of(handle);
    if (wall_time() < event.in_flight_until && !host.has_passed(*event.position)) return cudaErrorNotReady;
    host.join(*event.position);
    return cudaSuccess;
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
    LOCKED;
    count("event sync");
    if (cudaError_t error = check_readable(event_of(handle))) return error;
    wait_on_host(*event_of(handle).position);
    return cudaSuccess;
}

EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    LOCKED;
    *milliseconds = (event_of(end).position->time - event_of(start).position->time) / 1e6;
    return cudaSuccess;
}

// Graphs

EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(*mode, thread_mode);
    return cudaSuccess;
}

EXPORT int cuThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    return cudaThreadExchangeStreamCaptureMode(mode);
}

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t on, cudaStreamCaptureMode mode) {
    static unsigned long long captures = 0;
    LOCKED;
    if (capture || !on) return failure(on ? cudaErrorIllegalState : cudaErrorStreamCaptureUnsupported);
    count("capture");
    capture = new Capture;
    capture->id = ++captures;
    capture->mode = mode;
    capture->origin = on;
    enter_capture(streams[on]);
    return cudaSuccess;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t on, cudaStreamCaptureStatus* status) {
    LOCKED;
    *status = !streams[on].in_graph  ? cudaStreamCaptureStatusNone
              : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                     : cudaStreamCaptureStatusActive;
    return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t on, cudaStreamCaptureStatus* status, unsigned long long* id,
                                            cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    LOCKED;
    if (id) *id = streams[on].in_graph ? capture->id : 0;
    return cudaStreamIsCapturing(on, status);
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t on, cudaGraph_t* graph) {
    LOCKED;
    *graph = nullptr;
    if (!capture || capture->origin != on) return failure(cudaErrorIllegalState);
    std::unique_ptr<Capture> ended(capture);
    capture = nullptr;
    bool joined = true;
    for (auto& [_, stream] : streams) {
        size_t id = stream.lane.id;
        if (stream.in_graph) joined &= stream.captured.tick_of(id) <= streams[on].captured.tick_of(id);
        stream.in_graph = nullptr;
    }
    if (ended->invalidated) return failure(cudaErrorStreamCaptureInvalidated);
    if (!joined) return failure(cudaErrorStreamCaptureUnjoined);
    *graph = reinterpret_cast<cudaGraph_t>(new GraphHandle(ended->graph));
    return cudaSuccess;
}

EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* nodes) {
    *nodes = (*reinterpret_cast<GraphHandle*>(graph))->nodes.size();
    return cudaSuccess;
}

EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
    *ready = reinterpret_cast<cudaGraphExec_t>(new GraphHandle(*reinterpret_cast<GraphHandle*>(graph)));
    return cudaSuccess;
}

EXPORT cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    LOCKED;
    delete reinterpret_cast<GraphHandle*>(graph);
    return cudaSuccess;
}

EXPORT cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
    LOCKED;
    if (cudaError_t error = check_allowed_in_capture()) return error;
    return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(ready));
}

EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t on) {
    launch(on, "replay", [graph = *reinterpret_cast<GraphHandle*>(ready)](Lane& lane) {
        for (auto& inner : graph->lanes) inner->join(lane);
        graph->lanes[0]->waited = lane.waited;
        for (auto& [inner, operation] : graph->nodes) operation(*inner);
        lane.waited = graph->lanes[0]->waited;
        for (auto& inner : graph->lanes) lane.join(*inner);
    });
    return cudaSuccess;
}
