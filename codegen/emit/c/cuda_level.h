/* Kernels that need nothing of each other. In a capture each depends only on what came before them all, so the graph
   runs them side by side. That takes no stream or event of the module's own. Outside a capture they run in turn. */
struct Level {
  enum { MOST_BEFORE = 8 };
  const cudaStream_t stream;
  cudaGraphNode_t before[MOST_BEFORE], ends[MOST_BEFORE + MOST_SIDE_BY_SIDE];
  size_t before_count = 0, end_count = 0;
  bool forks = false;

  explicit Level(cudaStream_t given) : stream(given) {
    const cudaGraphNode_t *nodes;
    forks = latest(&nodes, &before_count) && before_count <= MOST_BEFORE;
    for (size_t i = 0; forks && i < before_count; ++i) before[i] = nodes[i];
  }

  /* Between two kernels, and after the last. */
  int32_t next() { return note_ends() ? follow(before, before_count) : OPKILN_OK; }
  int32_t join() { return note_ends() ? follow(ends, end_count) : OPKILN_OK; }

 private:
  /* What the next captured node would depend on. The query fails where the caller's edges carry data. */
  bool latest(const cudaGraphNode_t **nodes, size_t *count) const {
    cudaStreamCaptureStatus status;
#if CUDART_VERSION >= 13000
    const cudaError_t error = cudaStreamGetCaptureInfo(stream, &status, NULL, NULL, nodes, NULL, count);
#else
    const cudaError_t error = cudaStreamGetCaptureInfo(stream, &status, NULL, NULL, nodes, count);
#endif
    if (error != cudaSuccess) cudaGetLastError();
    return error == cudaSuccess && status == cudaStreamCaptureStatusActive;
  }

  /* A kernel without blocks adds no node, and leaves those that came before. */
  bool note_ends() {
    const cudaGraphNode_t *nodes;
    size_t count;
    if (!(forks = forks && latest(&nodes, &count))) return false;
    for (size_t i = 0; i < count; ++i) {
      size_t place = 0;
      while (place < end_count && ends[place] != nodes[i]) ++place;
      if (place == end_count) ends[end_count++] = nodes[i];
    }
    return true;
  }

  int32_t follow(cudaGraphNode_t *nodes, size_t count) const {
    if (count == 0) nodes = NULL; /* the level opens the graph */
#if CUDART_VERSION >= 13000
    return status_of(cudaStreamUpdateCaptureDependencies(stream, nodes, NULL, count, cudaStreamSetCaptureDependencies));
#else
    return status_of(cudaStreamUpdateCaptureDependencies(stream, nodes, count, cudaStreamSetCaptureDependencies));
#endif
  }
};
