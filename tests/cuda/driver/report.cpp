// What the driver has counted and found wrong.
#include <unistd.h>

#include <cstdio>
#include <map>
#include <utility>

#include "null.h"

namespace {

using Tally = std::map<std::string, long>;
Tally& counts = forever<Tally>();
Tally& faults = forever<Tally>();
std::string& events = forever<std::string>();
bool tracing = false;

const char* take(Tally& tally) {
    LOCKED;
    static std::string& lines = forever<std::string>();
    lines.clear();
    for (auto& [what, times] : tally) lines += std::to_string(times) + " " + what + "\n";
    tally.clear();
    return lines.c_str();
}

// So that a program that knows nothing of this driver still fails by it.
__attribute__((destructor)) void report_unread_faults() {
    if (faults.empty()) return;
    fprintf(stderr, "The null driver found faults:\n%s", take(faults));
    _exit(70);
}

}  // namespace

std::recursive_mutex& driver_lock() {
    static std::recursive_mutex& lock = forever<std::recursive_mutex>();
    return lock;
}

void count(const std::string& what, long amount) {
    LOCKED;
    counts[what] += amount;
}

void fault(const std::string& what) {
    LOCKED;
    faults[what]++;
}

void trace(const std::string& event) {
    LOCKED;
    if (tracing) events += event + "\n";
}

// Returns the events since the last call.
EXPORT const char* null_trace(bool on) {
    LOCKED;
    static std::string& taken = forever<std::string>();
    taken = std::exchange(events, "");
    tracing = on;
    return taken.c_str();
}

EXPORT void null_note(const char* event) { trace(event); }
EXPORT void null_fault(const char* what) { fault(what); }
EXPORT const char* null_take_counts() { return take(counts); }
EXPORT const char* null_take_faults() { return take(faults); }
