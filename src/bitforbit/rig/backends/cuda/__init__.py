"""The calibrator's CUDA back end."""
