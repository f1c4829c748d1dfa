"""Screens: one experiment under many interventions, each paired with its control."""
