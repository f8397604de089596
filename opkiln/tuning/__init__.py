"""Finding faster knobs for a source's kernels.

`session` runs a search: `search` proposes candidates, `trials` checks and times them in `programs`, and `decision`
settles which of them a build gets.
"""
