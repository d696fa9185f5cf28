"""What to draw next, and whether that is worth it."""
