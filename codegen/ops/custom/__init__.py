"""Users' own operators: traced from tensor expressions into stages, and translated into ordinary primitives."""
