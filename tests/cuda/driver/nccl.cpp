// NCCL for one rank whose peers always answer. A transfer touches its buffers, and occupies its link for a while.
#include <unistd.h>

#include <map>

#include "null.h"

namespace {

// Transfers on one link take turns, whichever communicator they belong to.
struct Link {
    double bytes_per_ns, latency;
    std::map<double, double> busy;

    // When a transfer that may start at `time` has ended.
    double carry(double time, double bytes) {
        constexpr size_t remembered = 4096;
        double duration = bytes / bytes_per_ns;
        auto next = busy.upper_bound(time);
        if (next != busy.begin()) time = std::max(time, std::prev(next)->second);
        for (; next != busy.end() && next->first < time + duration; ++next) time = next->second;
        busy[time] = time + duration;
        if (busy.size() > remembered) busy.erase(busy.begin());
        return time + duration + latency;
    }
};

Link& within_node = *new Link{360, 10000};
Link& between_nodes = *new Link{45, 20000};
int next_ports = 0;

struct Communicator {
    int size, rank;
    int ports = next_ports;  // If it crosses nodes: its ranks in each, whose ports its rings share.
    std::shared_ptr<char> in_use = std::make_shared<char>();  // Each graph that holds a collective shares this.
};

struct Buffer {
    const void* start;
    size_t bytes;
    bool written;
};

struct UniqueId {
    char bytes[128];
};

// Sends and receives between ncclGroupStart and ncclGroupEnd are one transfer, in both directions at once.
struct Exchange {
    int depth = 0;
    Communicator* communicator = nullptr;
    void* stream = nullptr;
    std::vector<Buffer> buffers;
};
thread_local Exchange exchange;

size_t bytes_of(size_t elements, int type) {
    constexpr size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return elements * widths[type];
}

int transfer(const char* kind, Communicator* communicator, void* stream, double sent, std::vector<Buffer> buffers) {
    LOCKED;
    Link* link = communicator->ports ? &between_nodes : &within_node;
    double carried = sent / std::max(communicator->ports, 1);
    keep_in_graph(stream, communicator->in_use);
    count("bytes sent", sent);
    launch(stream, kind, [=](Lane& lane) {
        for (const Buffer& buffer : buffers) touch(lane, buffer.start, buffer.bytes, buffer.written, kind);
        lane.time = link->carry(lane.time, carried);
    });
    ends_with_transfer(stream);
    return 0;
}

double to_others(const Communicator* communicator, size_t bytes) { return bytes * (1 - 1.0 / communicator->size); }

int end_group() {
    if (--exchange.depth || exchange.buffers.empty()) return 0;
    double moved[2] = {};
    for (const Buffer& buffer : exchange.buffers) moved[buffer.written] += buffer.bytes;
    transfer("exchange", exchange.communicator, exchange.stream, std::max(moved[0], moved[1]), exchange.buffers);
    exchange.buffers.clear();
    return 0;
}

int point_to_point(Buffer buffer, Communicator* communicator, void* stream) {
    exchange.depth++;
    exchange.communicator = communicator;
    exchange.stream = stream;
    exchange.buffers.push_back(buffer);
    return end_group();
}

int open(Communicator** communicator, int size, int rank) {
    count("communicator");
    count("communicator of " + std::to_string(size));
    *communicator = new Communicator{size, rank};
    return 0;
}

}  // namespace

// For the communicators that are opened from now on. With 0 they stay inside a node.
EXPORT void null_between_nodes(int ports) {
    LOCKED;
    next_ports = ports;
}

// For a copy engine that reads a peer's memory.
EXPORT void null_read_peer(void* stream, double bytes) {
    enqueue(stream, [=](Lane& lane) { lane.time = within_node.carry(lane.time, bytes) - within_node.latency; });
}

EXPORT int ncclCommInitRankConfig(Communicator** communicator, int size, UniqueId, int rank) {
    return open(communicator, size, rank);
}

// The colours of the other ranks aren't known here, so the part is taken to be as large as the whole.
EXPORT int ncclCommSplit(Communicator* whole, int colour, int key, Communicator** part) {
    count("communicator split");
    *part = nullptr;
    return colour < 0 ? 0 : open(part, whole->size, key);
}

EXPORT int ncclCommCount(Communicator* communicator, int* size) { return *size = communicator->size, 0; }
EXPORT int ncclCommUserRank(Communicator* communicator, int* rank) { return *rank = communicator->rank, 0; }
EXPORT int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0; }

EXPORT int ncclCommFinalize(Communicator* communicator) {
    if (communicator->in_use.use_count() > 1) fault("hang: NCCL waits for a live graph to let go of its communicator");
    while (is_stalled()) usleep(1000);  // It waits for its kernels, and for its peers.
    return 0;
}

EXPORT int ncclCommDestroy(Communicator* communicator) { return ncclCommFinalize(communicator); }

// It ends the kernels that wait for a peer.
EXPORT int ncclCommAbort(Communicator*) { return null_stall(false), 0; }

EXPORT int ncclGroupStart() { return exchange.depth++, 0; }
EXPORT int ncclGroupEnd() { return end_group(); }

EXPORT int ncclSend(const void* from, size_t elements, int type, int, Communicator* communicator, void* stream) {
    return point_to_point({from, bytes_of(elements, type), false}, communicator, stream);
}

EXPORT int ncclRecv(void* to, size_t elements, int type, int, Communicator* communicator, void* stream) {
    return point_to_point({to, bytes_of(elements, type), true}, communicator, stream);
}

EXPORT int ncclAllGather(const char* from, char* to, size_t elements, int type, Communicator* communicator, void* stream) {
    size_t part = bytes_of(elements, type), whole = part * communicator->size;
    // In place, this rank's own part is only read, and others may read it meanwhile.
    size_t before = part * communicator->rank, own = from == to + before ? part : 0;
    return transfer("all-gather", communicator, stream, to_others(communicator, whole),
                    {{from, part, false}, {to, before, true}, {to + before + own, whole - before - own, true}});
}

EXPORT int ncclReduceScatter(const void* from, void* to, size_t elements, int type, int, Communicator* communicator,
                             void* stream) {
    size_t part = bytes_of(elements, type), whole = part * communicator->size;
    return transfer("reduce-scatter", communicator, stream, to_others(communicator, whole),
                    {{from, whole, false}, {to, part, true}});
}

EXPORT int ncclAllReduce(const void* from, void* to, size_t elements, int type, int, Communicator* communicator,
                         void* stream) {
    size_t bytes = bytes_of(elements, type);
    return transfer("all-reduce", communicator, stream, 2 * to_others(communicator, bytes),
                    {{from, bytes, false}, {to, bytes, true}});
}

EXPORT int ncclAlltoAll(const void* from, void* to, size_t elements, int type, Communicator* communicator, void* stream) {
    size_t bytes = bytes_of(elements, type) * communicator->size;
    return transfer("all-to-all", communicator, stream, to_others(communicator, bytes),
                    {{from, bytes, false}, {to, bytes, true}});
}

EXPORT int ncclBcast(void* buffer, size_t elements, int type, int root, Communicator* communicator, void* stream) {
    size_t bytes = bytes_of(elements, type);
    return transfer("broadcast", communicator, stream, bytes, {{buffer, bytes, root != communicator->rank}});
}
