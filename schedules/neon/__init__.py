"""The tiles and instructions of NEON, on arm64 and armv7."""
