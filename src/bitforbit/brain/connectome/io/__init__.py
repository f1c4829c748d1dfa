"""Connectomes as files: tables of any kind, the layouts that hold them, and our stored form."""
