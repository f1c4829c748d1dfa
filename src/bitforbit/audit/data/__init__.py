"""Inputs and outputs of any array library, and how they are compared."""
