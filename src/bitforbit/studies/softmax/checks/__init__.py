"""The correctness checks of the softmax study."""
