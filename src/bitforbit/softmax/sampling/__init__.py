"""Draws a token from each row. `arithmetic` defines the draw, and `reference` states it plainly."""
