"""The papers' layers, in plain PyTorch."""
