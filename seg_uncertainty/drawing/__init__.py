"""Arrays to pictures: overlays, colour bars and slices."""
