"""The file that keeps what `tune` found. `records` is its format, and `choices` what a build takes from it."""
