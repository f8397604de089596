"""The loop structures that all CPUs share, and the general schedule."""
