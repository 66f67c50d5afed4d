// Allocations and copies. Device memory is address space that can't be read, so a model of any size costs nothing.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "null.h"

namespace {

struct Allocation {
    size_t bytes;
    cudaMemoryType kind;
    int device;
};

auto& allocations = forever<std::map<const char*, Allocation>>();

constexpr size_t shared_bytes = 16 << 20;

// With NULL_DRIVER_PINNED=aliased, all large pinned allocations are the same few pages, so that any amount fits.
bool is_aliased(size_t bytes) { return bytes >= shared_bytes && getenv("NULL_DRIVER_PINNED"); }

bool alias_pages(char* start, size_t bytes) {
    static int file = memfd_create("pinned", MFD_CLOEXEC);
    if (ftruncate(file, shared_bytes)) return false;
    for (size_t at = 0; at < bytes; at += shared_bytes) {
        size_t length = std::min(shared_bytes, bytes - at);
        if (mmap(start + at, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED) return false;
    }
    return true;
}

cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType kind) {
    LOCKED;
    if (cudaError_t error = check_allowed_in_capture()) return error;
    bytes = std::max<size_t>(bytes, 1);
    int access = kind == cudaMemoryTypeHost ? PROT_READ | PROT_WRITE : PROT_NONE;
    *pointer = mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*pointer == MAP_FAILED) return failure(cudaErrorMemoryAllocation);
    if (kind == cudaMemoryTypeHost && is_aliased(bytes) && !alias_pages(static_cast<char*>(*pointer), bytes))
        return failure(cudaErrorMemoryAllocation);
    count(kind == cudaMemoryTypeHost ? "pinned allocation" : "device allocation");
    allocations[static_cast<char*>(*pointer)] = {bytes, kind, use_device()};
    return cudaSuccess;
}

const Allocation* allocation_at(const void* pointer) {
    auto at = static_cast<const char*>(pointer);
    auto next = allocations.upper_bound(at);
    if (next == allocations.begin()) return nullptr;
    auto& [start, allocation] = *std::prev(next);
    return at < start + allocation.bytes ? &allocation : nullptr;
}

}  // namespace

EXPORT cudaError_t cudaMalloc(void** pointer, size_t bytes) { return allocate(pointer, bytes, cudaMemoryTypeDevice); }

EXPORT cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
    return allocate(pointer, bytes, cudaMemoryTypeHost);
}

EXPORT cudaError_t cudaFree(void* pointer) {
    LOCKED;
    use_device();
    if (!pointer) return cudaSuccess;
    if (cudaError_t error = check_allowed_in_capture()) return error;
    wait_for_device();
    size_t bytes = allocations.at(static_cast<char*>(pointer)).bytes;
    forget_touches(pointer, bytes);
    allocations.erase(static_cast<char*>(pointer));
    munmap(pointer, bytes);
    return cudaSuccess;
}

EXPORT cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    LOCKED;
    memset(attributes, 0, sizeof *attributes);
    if (const Allocation* allocation = allocation_at(pointer)) {
        attributes->type = allocation->kind;
        attributes->device = allocation->device;
        attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
    }
    return cudaSuccess;
}

// Triton asks for the device address of each tensor, and refuses one that has none.
EXPORT int cuPointerGetAttribute(const void** address, int, const void* pointer) {
    LOCKED;
    *address = pointer;
    return allocation_at(pointer) ? 0 : 1;
}

EXPORT cudaError_t cudaMemcpyAsync(void* to, const void*, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    LOCKED;
    launch(stream, kind == cudaMemcpyHostToDevice ? "copy in" : kind == cudaMemcpyDeviceToHost ? "copy out" : "copy");
    if (kind != cudaMemcpyDeviceToHost) return cudaSuccess;
    memset(to, 0, allocation_at(to) && is_aliased(bytes) ? shared_bytes : bytes);
    return allocation_at(to) ? cudaSuccess : cudaStreamSynchronize(stream);  // Only pinned memory is filled later.
}

EXPORT cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) {
    launch(stream, "memset");
    return cudaSuccess;
}
