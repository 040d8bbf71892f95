"""Our checkpoints, and other programs' weights."""
