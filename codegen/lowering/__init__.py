"""From a graph to a program: fusion, views, the choice of kernels and the memory plan."""
