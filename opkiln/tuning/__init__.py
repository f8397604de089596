"""Finding faster knobs for a model's kernels, and the file that keeps them.

`records` is the file, and `choices` what a build takes from it. `session` runs a search: `search` proposes candidates,
`trials` checks and times them in `programs`, and `decision` settles which of them a build gets.
"""
