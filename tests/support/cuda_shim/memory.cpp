// Checks each load and store of generated code, which g++'s -fsanitize flags report to the hooks at the end.
// Every byte remembers who last wrote and read it, so a race is found in whichever order the fibers run.
#include <stdlib.h>
#include <string.h>

#include <map>
#include <utility>
#include <vector>

#include "shim.h"

namespace shim {
// An epoch is a grid for global memory, and the time between two barriers for shared memory.
struct History {
  unsigned written_in, writer, read_in, reader;
};
constexpr unsigned SEVERAL = ~0u, IN_FLIGHT = ~0u, BY_HOST = 1;

static std::map<const char *, std::vector<History>> allocations;
static std::vector<History> shared, provided;
alignas(128) char launch_memory[MOST_SHARED_BYTES];
static const char *shared_start;
static unsigned epoch = BY_HOST, grid_epoch, block_epoch;
static unsigned first_thread;  // grids that overlap number their threads apart
static bool overlaps;
unsigned long long wide_accesses;

char *allocate(size_t size) {
  char *address = (char *)aligned_alloc(256, size / 256 * 256 + 512);
  allocations[address].resize(size);
  return (char *)memset(address, 0xA5, size);
}

bool release(char *address) { return allocations.erase(address) && (free(address), true); }

static History *history_of(const void *address, size_t size) {
  auto found = allocations.upper_bound((const char *)address);
  if (found == allocations.begin()) return nullptr;
  const size_t offset = (const char *)address - (--found)->first;
  return offset + size <= found->second.size() ? &found->second[offset] : nullptr;
}

bool is_device_range(const void *address, size_t size) { return history_of(address, size); }

void mark_written(const void *address, size_t size) {
  History *bytes = history_of(address, size);
  for (size_t i = 0; i < size; ++i) bytes[i].written_in = BY_HOST;
}

void begin_grid(char *start, char *end, size_t launch_bytes) {
  shared_start = start;
  provided.assign(launch_bytes, {});
  shared.resize(end - start);
  if (!overlaps) grid_epoch = ++epoch, first_thread = 0;
  first_thread += std::exchange(overlaps, false) << 27;
}
void overlap_next_grid() { overlaps = true; }
void begin_block() { block_epoch = ++epoch; }
void pass_barrier() { ++epoch; }

static void record(History *bytes, size_t size, bool writes, unsigned now, unsigned born, const char *space) {
  const unsigned me = first_thread + block_index().x * 1024 + thread_index().x;
  for (History *byte = bytes; byte < bytes + size; ++byte) {
    if (byte->written_in == IN_FLIGHT) fault("a thread touches shared memory before its copy has been waited for");
    if ((byte->written_in == now && byte->writer != me) || (writes && byte->read_in == now && byte->reader != me))
      fault("two threads race for %s memory", space);
    if (!writes && byte->written_in < born) fault("a thread reads %s memory that was never written", space);
    if (writes)
      byte->written_in = now, byte->writer = me;
    else
      byte->reader = byte->read_in == now && byte->reader != me ? SEVERAL : me, byte->read_in = now;
  }
}

static History *provided_history(const void *address, size_t size) {
  const size_t offset = (const char *)address - launch_memory;
  return offset < provided.size() && offset + size <= provided.size() ? &provided[offset] : nullptr;
}

// A copy may write at any time from its start to its wait, so it counts as a write at both.
void set_in_flight(const void *address, size_t size, bool flying) {
  History *bytes = provided_history(address, size);
  if (!bytes) fault("a copy outside shared memory");
  for (size_t i = 0; i < size && !flying; ++i) bytes[i].written_in = 0;
  record(bytes, size, true, epoch, block_epoch, "shared");
  for (size_t i = 0; i < size && flying; ++i) bytes[i].written_in = IN_FLIGHT;
  if (flying) count_banks(&provided, (const char *)address, size);
}

void access(const void *address, size_t size, bool writes) {
  if (!in_kernel()) {
    if (history_of(address, 1)) fault("the host touches device memory");
    return;
  }
  if (on_own_stack(address)) return;
  if (const size_t offset = (const char *)address - shared_start; offset < shared.size())
    return record(&shared[offset], size, writes, epoch, block_epoch, "shared");
  if (History *bytes = provided_history(address, size))
    return record(bytes, size, writes, epoch, block_epoch, "shared");
  History *bytes = history_of(address, size);
  if (!bytes) fault("a thread %s %zu bytes outside every buffer", writes ? "writes" : "reads", size);
  wide_accesses += size == 16;
  record(bytes, size, writes, grid_epoch, BY_HOST, "global");
}

static void reported(const void *site, const void *address, size_t size, bool writes) {
  access(address, size, writes);
  if (in_kernel() && provided_history(address, size)) count_banks(site, (const char *)address, size);
}
}  // namespace shim

#define REPORT(size, writes) shim::reported(__builtin_return_address(0), address, size, writes)
#define HOOKS(size)                                              \
  void __tsan_read##size(void *address) { REPORT(size, false); } \
  void __tsan_write##size(void *address) { REPORT(size, true); }

extern "C" {
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(void *address, size_t size) { REPORT(size, false); }
void __tsan_write_range(void *address, size_t size) { REPORT(size, true); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1(void *, void *address) { shim::fault("a misaligned access at %p", address); }
void __ubsan_handle_out_of_bounds(void *, void *) { shim::fault("an index outside a register or shared array"); }
}
