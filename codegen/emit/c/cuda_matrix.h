/* Asynchronous copies and the matrix instructions of sm_80 and newer. */
static __device__ __forceinline__ uint in_shared(const void *address) {
  return (uint)__cvta_generic_to_shared(address);
}

/* Where `inside` is false, nothing is read and zeros are written. Only 16 bytes can bypass the L1 cache. */
template <int bytes>
static __device__ __forceinline__ void copy_async(void *to, const void *from, bool inside) {
  const uint place = in_shared(to), read = inside ? bytes : 0;
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(place), "l"(from), "r"(read) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :
                 : "r"(place), "l"(from), "n"(bytes), "r"(read)
                 : "memory");
  }
}

static __device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

/* Until all but this thread's latest groups have arrived. */
template <int groups>
static __device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(groups) : "memory");
}

/* Four matrices of eight rows by four words. Each lane names one row, and gets one word of each matrix. */
static __device__ __forceinline__ void load_matrices(uint *words, const void *row) {
  const uint place = in_shared(row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(place)
               : "memory");
}

static __device__ __forceinline__ uint word_of_tf32(float value) {
  uint word;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
  return word;
}

static __device__ __forceinline__ uint word_of_f16(float low, float high) {
  uint word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

static __device__ __forceinline__ uint word_of_bf16(float low, float high) {
  uint word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

/* A warp adds the products of 16 rows and 8 columns, over 32 bytes of each. Integers wrap, as on a CPU. */
#define MULTIPLY(name, T, instruction, sum)                                                              \
  static __device__ __forceinline__ void name(T *c, const uint *a, const uint *b) {                      \
    asm volatile("mma.sync.aligned." instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "       \
                 "{%0, %1, %2, %3};"                                                                     \
                 : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                                            \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                    \
  }
MULTIPLY(multiply_s8, int, "m16n8k32.row.col.s32.s8.s8.s32", "+r")
MULTIPLY(multiply_tf32, float, "m16n8k8.row.col.f32.tf32.tf32.f32", "+f")
MULTIPLY(multiply_f16, float, "m16n8k16.row.col.f32.f16.f16.f32", "+f")
MULTIPLY(multiply_bf16, float, "m16n8k16.row.col.f32.bf16.bf16.f32", "+f")
