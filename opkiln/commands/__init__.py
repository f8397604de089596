"""One file a command, each with `add_arguments(parser)` and `run(options)`. Its docstring is its help."""
