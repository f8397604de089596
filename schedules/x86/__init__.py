"""The tiles, instructions and own families of x86-64."""
