"""Running, timing and checking built CUDA modules. Only `preparing` needs TVM."""
