"""Connectomes as files: publishers' tables and matrices, and our stored form."""
