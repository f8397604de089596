// What the three parts of the shim and the generated code call of each other.
#pragma once
#include <cuda_runtime_api.h>

namespace shim {
// For kernels and launchers.
__attribute__((const)) uint3 thread_index();
__attribute__((const)) uint3 block_index();
void barrier(int line);
unsigned long long shuffle_xor(unsigned mask, unsigned long long value, int distance);
cudaError_t enqueue(const cudaLaunchConfig_t &, void (*call)(void *), const void *closure, size_t, char *shared,
                    char *end);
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
void begin_grid(char *shared, char *end);
void begin_block();
void pass_barrier();
extern unsigned long long wide_accesses;  // of 16 bytes, to global memory
}  // namespace shim
