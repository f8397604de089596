"""How it is computed: kernel families, their knobs and their instructions."""
