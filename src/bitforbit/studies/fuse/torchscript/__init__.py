"""`bitforbit fuse bench`: TorchScript graphs timed beside eager PyTorch and its fusers."""
