"""One reader for each kind of file. `io.images.open_image` chooses among them."""
