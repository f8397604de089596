/* What the generated kernels call. */
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;

/* A narrow integer as an int whose origin nvcc cannot see. Its 16-bit arithmetic takes twice the instructions. */
template <typename T>
static __device__ __forceinline__ auto widened(T value) {
  if constexpr (std::is_integral_v<T> && sizeof(T) < sizeof(int)) {
    int wide = value;
    asm("" : "+r"(wide));
    return wide;
  } else {
    return value;
  }
}

/* With both values computed first, this is one instruction and no branch. */
template <typename A, typename B>
static __device__ __forceinline__ auto either(bool first, A a, B b) {
  return first ? a : b;
}

template <typename T>
static __device__ __forceinline__ bool is_nan(T value) {
  if constexpr (std::is_integral_v<T>) {
    return false;
  } else {
    return !(value == value);
  }
}

/* These hide CUDA's own, which drop a NaN on either side. */
template <typename A, typename B>
static __device__ __forceinline__ auto min(A a, B b) {
  const auto x = widened(a);
  const auto y = widened(b);
  return either((x < y) | is_nan(x), x, y);
}
template <typename A, typename B>
static __device__ __forceinline__ auto max(A a, B b) {
  const auto x = widened(a);
  const auto y = widened(b);
  return either((x > y) | is_nan(x), x, y);
}

/* The overflow of a signed integer is undefined, and that of an unsigned one wraps. */
#define WRAPPING(name, op)                                         \
  template <typename A, typename B>                                \
  static __device__ __forceinline__ auto name(A a, B b) {          \
    typedef std::make_unsigned_t<decltype(a op b)> without_sign;   \
    return (decltype(a op b))((without_sign)a op(without_sign) b); \
  }
WRAPPING(wrapping_add, +)
WRAPPING(wrapping_sub, -)
WRAPPING(wrapping_mul, *)

template <int bytes>
using Word = std::conditional_t<bytes <= 4, std::conditional_t<bytes == 2, ushort, uint>,
                                std::conditional_t<bytes == 8, uint2, uint4>>;

/* One load and one store. Both addresses are multiples of the size. */
template <int lanes, typename T>
static __device__ __forceinline__ void copy(T *to, const T *from) {
  typedef Word<lanes * sizeof(T)> word;
  *(word *)to = *(const word *)from;
}

template <int lanes, typename T, typename V>
static __device__ __forceinline__ void fill(T *to, V value) {
  alignas(16) T values[lanes];
#pragma unroll
  for (int lane = 0; lane < lanes; ++lane) values[lane] = value;
  copy<lanes>(to, values);
}

/* Only the load is conditional, so it becomes a predicated instruction and later loads need not wait for it. */
template <int lanes, typename T, typename V>
static __device__ __forceinline__ void copy_if(T *to, const T *from, bool inside, V otherwise) {
  typedef Word<lanes * sizeof(T)> word;
  word values;
  fill<lanes>((T *)&values, otherwise);
  if (inside) values = *(const word *)from;
  *(word *)to = values;
}

static __device__ __forceinline__ int dot4(const signed char *a, const signed char *b, int sum) {
  return __dp4a(*(const int *)a, *(const int *)b, sum);
}

/* The parts of narrow weights, by their number from an address on. */
template <typename T>
static __device__ __forceinline__ float float_at(const void *first, int number) {
  return (float)((const T *)first)[number];
}

static __device__ __forceinline__ float bfloat16_at(const void *first, int number) {
  const uint word = ((const uint *)first)[number / 2];
  return __uint_as_float(number % 2 ? word & 0xFFFF0000u : word << 16);
}

/* A level less a whole zero point, in two instructions: the level's bits stay where they are, in a float whose
   exponent makes them count as 1, 2, 4 and so on. A conversion would take eight times as long. */
template <int bits>
static __device__ __forceinline__ float level_at(const void *first, int number, float zero) {
  const int shift = number * bits % 16;
  const uint word = ((const uint *)first)[number * bits / 32] >> (number * bits & 16), power = (150u - shift) << 23;
  return __uint_as_float((word & ((1u << bits) - 1) << shift) | power) - (__uint_as_float(power) + zero);
}

/* Every block is whole warps, and no thread leaves before its last shuffle. */
template <typename T>
static __device__ __forceinline__ T from_lane_xor(T value, int distance) {
  return __shfl_xor_sync(0xffffffffu, value, distance);
}

/* An untyped address, which becomes whichever pointer a kernel or a set-up takes. */
struct Address {
  char *bytes;
  template <typename T>
  __host__ __device__ __forceinline__ operator T *() const {
    return (T *)bytes;
  }
};

static __host__ __device__ __forceinline__ Address at(const void *bytes) { return Address{(char *)bytes}; }

/* The shared memory that the launch provides. */
extern __shared__ __align__(128) char launch_memory[];
static __device__ __forceinline__ Address shared_at(int start) { return Address{launch_memory + start}; }
