"""Finding faster knobs for a source's kernels.

`session` runs a search: `search` proposes candidates, `trials` checks and times them, and `decision` settles which of
them a build gets. These need no TVM. Their programs come from a `stock`: a `workshop` compiles them as they are asked
for, and a `bundle` holds what `bundling` has compiled beforehand.
"""
