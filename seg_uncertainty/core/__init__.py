"""Records, limits and errors that every other package shares."""
