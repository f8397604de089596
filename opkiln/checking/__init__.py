"""Checking and timing a source's functions.

`functions` draws their samples, `testbed` builds and runs them, and `verifying` and `racing` are what `verify` and
`bench` do. `differences`, `tolerances` and `drift` say what is right.
"""
