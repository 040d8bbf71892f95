"""The user's files: images, masks and class tables, and their pairing."""
