"""WebAssembly's 128-bit SIMD, as engines compile it for the processor beneath them."""
