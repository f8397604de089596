/* How a call may use the machine. NULL stands for the calling thread, and on a GPU for the default stream. */
typedef struct opkiln_context {
  uint32_t struct_size; /* sizeof(opkiln_context); members past this size are not read */
  int32_t threads;
  /* Calls task(arg, index, worker) for each index below count, and returns when all have returned.
     count is at most threads. The pool may have any number of workers, and number them as it likes. */
  void (*parallel_for)(void *pool, void (*task)(void *arg, int32_t index, int32_t worker), void *arg, int32_t count);
  void *pool;
  void *stream; /* a cudaStream_t */
} opkiln_context;
