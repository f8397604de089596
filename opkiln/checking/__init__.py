"""What `inspect`, `verify` and `bench` do. `rig` builds and runs, and `differences` and `drift` say what is right."""
