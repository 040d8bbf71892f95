"""The result folder: its layout, its lock, and a writer for each kind of file in it."""
