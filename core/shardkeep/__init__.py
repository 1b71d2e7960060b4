"""Save and load distributed PyTorch training state."""
