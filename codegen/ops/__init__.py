"""The operators of the graph, a module for each kind. `base` says what an operator is."""
