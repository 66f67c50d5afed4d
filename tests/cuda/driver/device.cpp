// Eight devices that describe themselves as H100s, the threads that use them, and kernel launches.
#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

#include "null.h"

namespace {

constexpr int devices = 8, processors = 132, shared_memory = 232448;
constexpr size_t memory = 80ul << 30;

std::atomic<unsigned> contexts = 0;  // A bit for each device. A real context takes over 500 MiB.
thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local void *configured_stream = nullptr, *blas_stream = nullptr;

struct Workspace {
    const void* start = nullptr;
    size_t bytes = 0;
};
thread_local Workspace blas_workspace;

// An H100's, unless NULL_DRIVER_CAPABILITY gives another, such as "7.5". Nothing else of the device changes with it.
struct Capability {
    int major = 9, minor = 0;
};

Capability capability() {
    Capability found;
    const char* given = getenv("NULL_DRIVER_CAPABILITY");
    if (given && *given && sscanf(given, "%d.%d", &found.major, &found.minor) != 2) {
        fprintf(stderr, "NULL_DRIVER_CAPABILITY must be a compute capability such as 7.5 or 10.0.\n");
        _Exit(2);
    }
    return found;
}

int attribute(int which) {
    switch (which) {
        case cudaDevAttrMaxThreadsPerBlock: return 1024;
        case cudaDevAttrMaxGridDimX: return 2147483647;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrClockRate:
        case cudaDevAttrMemoryClockRate: return 1980000;
        case cudaDevAttrMultiProcessorCount: return processors;
        case cudaDevAttrGlobalMemoryBusWidth: return 5120;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
        case cudaDevAttrComputeCapabilityMajor: return capability().major;
        case cudaDevAttrComputeCapabilityMinor: return capability().minor;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_memory + 1024;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared_memory;
        default: return 0;
    }
}

int succeed() { return 0; }

template <typename T>
cudaError_t answer(T* place, T value) {
    *place = value;
    return cudaSuccess;
}

auto& loaded = forever<std::set<const void*>>();

// CUDA loads a kernel at its first launch, and the host may then wait for all kernels that are running.
int kernel(void* stream, const char* kind, const void* function) {
    LOCKED;
    if (loaded.insert(function).second) {
        count("first launch");
        trace("load");
    }
    launch(stream, kind);
    return 0;
}

// A captured GEMM keeps its workspace's address, and each replay writes there.
int gemm(void* stream, Workspace workspace) {
    static const char any_gemm = 0;
    cudaStreamCaptureStatus status;
    cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status);
    if (status == cudaStreamCaptureStatusNone || !workspace.bytes) return kernel(stream, "gemm", &any_gemm);
    auto event = "workspace " + std::to_string(reinterpret_cast<size_t>(workspace.start)) + " " + std::to_string(workspace.bytes);
    launch(stream, "gemm", [event](Lane&) { trace(event); });
    return 0;
}

void* const some_handle = reinterpret_cast<void*>(8);

}  // namespace

cudaError_t failure(cudaError_t error) { return last_error = error; }

int use_device() {
    contexts |= 1u << current_device;
    return current_device;
}

EXPORT void null_unload_kernels() {
    LOCKED;
    loaded.clear();
}

EXPORT unsigned null_contexts() { return contexts; }
EXPORT void null_close_context(int device) { contexts &= ~(1u << device); }

// The runtime

EXPORT cudaError_t cudaGetDeviceCount(int* found) { return answer(found, devices); }
EXPORT cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
EXPORT cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return answer(value, attribute(which)); }
EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
EXPORT cudaError_t cudaPeekAtLastError() { return last_error; }

EXPORT cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

EXPORT cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= devices) return failure(cudaErrorInvalidDevice);
    current_device = device;
    use_device();
    return cudaSuccess;
}

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int device) {
    memset(found, 0, sizeof *found);
    strcpy(found->name, "Null H100");
    found->uuid.bytes[0] = device;
    found->major = capability().major;
    found->minor = capability().minor;
    found->totalGlobalMem = memory;
    found->l2CacheSize = 50 << 20;
    found->multiProcessorCount = processors;
    found->warpSize = 32;
    found->maxBlocksPerMultiProcessor = 32;
    found->maxThreadsPerMultiProcessor = 2048;
    found->maxThreadsPerBlock = found->maxThreadsDim[0] = found->maxThreadsDim[1] = 1024;
    found->maxThreadsDim[2] = 64;
    found->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
    found->maxGridSize[1] = found->maxGridSize[2] = 65535;
    found->regsPerBlock = found->regsPerMultiprocessor = 65536;
    found->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    found->sharedMemPerBlockOptin = shared_memory;
    found->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    return answer(greatest, -5);
}

EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    *free = memory;
    return answer(total, memory);
}

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
    memset(found, 0, sizeof *found);
    found->maxThreadsPerBlock = 1024;
    found->ptxVersion = found->binaryVersion = 10 * capability().major + capability().minor;
    found->numRegs = 32;
    return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    return answer(blocks, 2);
}

EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                                    cudaDriverEntryPointQueryResult* result) {
    void* ours = dlsym(RTLD_DEFAULT, name);
    if (result) *result = cudaDriverEntryPointSuccess;
    return answer(function, ours ? ours : reinterpret_cast<void*>(succeed));
}

// What nvcc makes of kernel<<<grid, block, shared, stream>>>(...)

EXPORT unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void* stream) { return answer(&configured_stream, stream); }
EXPORT int __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void** stream) { return answer(stream, configured_stream); }
EXPORT int __cudaGetKernel(const void** handle, const void* function) { return answer(handle, function); }

EXPORT int __cudaLaunchKernel(void* function, dim3, dim3, void**, size_t, void* stream) {
    return kernel(stream, "kernel", function);
}

EXPORT cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void**, size_t, cudaStream_t stream) {
    return static_cast<cudaError_t>(kernel(stream, "kernel", function));
}

EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void**) {
    return static_cast<cudaError_t>(kernel(config->stream, "kernel", function));
}

// The driver, as Triton and Inductor use it

struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
};

EXPORT int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
EXPORT int cuGetExportTable() { return cudaErrorNotSupported; }  // NVRTC looks for the driver's cache.
EXPORT int cuDeviceGet(int* device, int index) { return answer(device, index); }
EXPORT int cuDeviceGetAttribute(int* value, int which, int) { return answer(value, attribute(which)); }
EXPORT int cuCtxGetCurrent(void** context) { return answer(context, some_handle); }
EXPORT int cuCtxGetDevice(int* device) { return cudaGetDevice(device); }
EXPORT int cuGetErrorString(int, const char** text) { return answer(text, static_cast<const char*>("invalid value")); }
EXPORT int cuModuleLoad(void** module, const char*) { return answer(module, some_handle); }
EXPORT int cuModuleLoadData(void** module, const void*) { return answer(module, some_handle); }
EXPORT int cuModuleGetFunction(void** function, void*, const char*) { return answer<void*>(function, new char); }
EXPORT int cuLaunchKernelEx(const LaunchConfig* config, void* function) { return kernel(config->stream, "triton kernel", function); }

EXPORT int cuDevicePrimaryCtxGetState(int device, unsigned*, int* active) {
    return answer(active, static_cast<int>(contexts >> device & 1));
}

EXPORT int cuFuncGetAttribute(int* value, int which, void*) {
    constexpr int most_threads = 0, registers = 4;
    return answer(value, which == most_threads ? 1024 : which == registers ? 32 : 0);
}

EXPORT int cuLaunchKernel(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void* stream) {
    return kernel(stream, "triton kernel", function);
}

// cuBLAS

EXPORT int cublasCreate_v2(void** handle) { return answer(handle, static_cast<void*>(new char)); }
EXPORT int cublasSetStream_v2(void*, void* stream) { return answer(&blas_stream, stream); }

EXPORT int cublasSetWorkspace_v2(void*, void* start, size_t bytes) { return answer(&blas_workspace, {start, bytes}); }

#define GEMM(name) \
    EXPORT int name() { return gemm(blas_stream, blas_workspace); }
GEMM(cublasGemmEx)
GEMM(cublasSgemmEx)
GEMM(cublasSgemm_v2)
GEMM(cublasDgemm_v2)
GEMM(cublasGemmStridedBatchedEx)
GEMM(cublasSgemmStridedBatched)
GEMM(cublasDgemmStridedBatched)

using Any = const void*;

EXPORT int cublasLtMatmul(Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any workspace, size_t bytes,
                          void* stream) {
    return gemm(stream, {workspace, bytes});
}

EXPORT int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any, int* found) {
    return answer(found, 1);
}
