"""The result folder: writing, resuming, summarising and opening it."""
