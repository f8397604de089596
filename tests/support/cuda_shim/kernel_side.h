// Included before a generated .cu file, so that g++ compiles it. The runtime's API is declared by its real header.
#define __shared__ static __attribute__((used, section("shared_memory")))
#define __launch_bounds__(...)
#include <cuda_runtime.h>
#include <string.h>
#define alignas(bytes) __attribute__((aligned(bytes)))

#include "shim.h"

extern char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));

#define threadIdx shim::thread_index()
#define blockIdx shim::block_index()
#define __syncthreads() shim::barrier(__LINE__)

template <typename T>
static inline T __shfl_xor_sync(unsigned mask, T value, int distance) {
  if (mask != ~0u || distance < 1 || distance > 31) shim::fault("a shuffle of %x by %d", mask, distance);
  shim::Offer own;
  memcpy(&own, &value, sizeof value);
  own = shim::from_lane(shim::exchange(distance, own), threadIdx.x % 32 ^ distance);
  memcpy(&value, &own, sizeof value);
  return value;
}

namespace shim {
template <typename T>
static inline Operand operand(T &&value) {
  return {(void *)&value, sizeof value};
}

template <typename... Operands>
static inline void ptx(const char *text, Operands... given) {
  const Operand operands[] = {given..., {}};
  execute(text, operands);
}
}  // namespace shim

static inline size_t __cvta_generic_to_shared(const void *address) {
  return (const char *)address - shim::launch_memory;
}

static inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
  return sum;
}

static inline int __float2int_rn(float value) {
  if (value != value) return 0;
  return value >= 0x1p31f ? 2147483647 : value <= -0x1p31f ? -2147483647 - 1 : (int)__builtin_nearbyintf(value);
}

static inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
static inline float __int_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline double __longlong_as_double(unsigned long long bits) { return __builtin_bit_cast(double, bits); }

template <typename... Parameters, typename... Arguments>
static cudaError_t launch_on_fibers(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                                    Arguments... given) {
  auto bound = [kernel](Parameters... values) { return [=] { kernel(values...); }; }(given...);
  auto call = [](void *closure) { (*(decltype(bound) *)closure)(); };
  return shim::enqueue(*config, (const void *)kernel, call, &bound, sizeof bound, __start_shared_memory,
                       __stop_shared_memory);
}
#define cudaLaunchKernelEx launch_on_fibers
#define cudaGetSymbolAddress(address, symbol) shim::symbol_address(address, symbol, sizeof symbol)
