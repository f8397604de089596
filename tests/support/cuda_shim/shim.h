// What the parts of the shim and the generated code call of each other.
#pragma once
#include <cuda_runtime_api.h>

namespace shim {
// For kernels and launchers.
__attribute__((const)) uint3 thread_index();
__attribute__((const)) uint3 block_index();
void barrier(int line);
struct Offer {
  unsigned words[6];
};
const Offer *exchange(size_t site, Offer own);  // waits for the whole warp, and gives what each lane has offered
Offer from_lane(const Offer *offers, int lane);  // generated code may not read the shim's memory itself
struct Operand {
  void *address;
  size_t size;
};
void execute(const char *ptx, const Operand *operands);
constexpr size_t MOST_SHARED_BYTES = 99 << 10;
extern char launch_memory[];
cudaError_t enqueue(const cudaLaunchConfig_t &, const void *kernel, void (*call)(void *), const void *closure, size_t,
                    char *shared, char *end);
cudaError_t symbol_address(void **address, const void *symbol, size_t size);

// fibers.cpp
void run_grid(unsigned blocks, unsigned threads, void (*call)(void *), const void *closure, size_t size);
bool in_kernel();
bool on_own_stack(const void *address);
void fault(const char *format, ...);  // within a kernel it ends the grid
const char *take_fault();

// memory.cpp
char *allocate(size_t size);
bool release(char *address);
bool is_device_range(const void *address, size_t size);
void mark_written(const void *address, size_t size);
void access(const void *address, size_t size, bool writes);
void set_in_flight(const void *address, size_t size, bool flying);
void begin_grid(char *shared, char *end, size_t launch_bytes);
void overlap_next_grid();
void begin_block();
void pass_barrier();
extern unsigned long long wide_accesses;  // of 16 bytes, to global memory

// instructions.cpp and banks.cpp
void forget_copies();
void count_banks(const void *site, const char *address, size_t size);
void settle_banks();
}  // namespace shim
