"""The graph of whole-array operations that both front ends build."""
