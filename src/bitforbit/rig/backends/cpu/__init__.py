"""The calibrator's CPU back end."""
