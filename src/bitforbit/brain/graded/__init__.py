"""Graded cells, eyes and light, as users describe them. engine/graded simulates them."""
