"""The simulator's CPU back end."""
