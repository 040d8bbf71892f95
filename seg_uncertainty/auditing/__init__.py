"""Finding the wrong masks in a labelled set."""
