// A CUDA runtime, driver, cuBLAS and NCCL that run no kernel. It is preloaded under torch's real CUDA build.
//
// Work is never done, only ordered: each stream is a lane with a vector clock and a modelled time, and events carry
// both from lane to lane. Device memory is never touched, and whatever the host reads of it is zero.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))
#define LOCKED std::lock_guard<std::recursive_mutex> held(driver_lock())

// All that has happened before a point in a lane, and the nanosecond at which the device gets there.
struct Position {
    std::vector<long> ticks;
    double time = 0;

    void join(const Position& other);
    bool has_passed(const Position& other) const;
    long tick_of(size_t lane) const { return lane < ticks.size() ? ticks[lane] : 0; }
};

struct Lane : Position {
    Lane();
    long tick();
    size_t id;
    double waited = 0;  // For other lanes, in all.
};

using Operation = std::function<void(Lane&)>;

// State is never destroyed, because torch still calls in while the process exits.
template <typename T>
T& forever() {
    return *new T;
}

// report.cpp
std::recursive_mutex& driver_lock();
void count(const std::string& what, long amount = 1);
void fault(const std::string& what);
void trace(const std::string& event);  // Kept in order, while Python asks for it.

// device.cpp
cudaError_t failure(cudaError_t error);
int use_device();  // Gives the calling thread's device a context, as nearly every real call does.
void launch(void* stream, const char* kind, Operation operation = nullptr);

// streams.cpp
void enqueue(void* stream, Operation operation);  // Runs it now, or in each replay if the stream is being captured.
void keep_in_graph(void* stream, std::shared_ptr<void> resource);
void wait_for_device();
void ends_with_transfer(void* stream);  // Until its next launch.
EXPORT void null_stall(bool on);
bool is_stalled();  // As if a peer never came to a collective.
cudaError_t check_allowed_in_capture();

// races.cpp
void touch(Lane& lane, const void* start, size_t bytes, bool writes, const std::string& what);
void forget_touches(const void* start, size_t bytes);
