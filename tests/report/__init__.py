"""A package, so that the shared browser is closed after its last test."""
