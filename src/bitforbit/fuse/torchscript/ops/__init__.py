"""PyTorch's operators, expressed in the fuser's own."""
