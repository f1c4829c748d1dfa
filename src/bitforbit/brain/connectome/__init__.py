"""Connectomes: the wiring and its annotations, and how they are fetched, read and generated."""
