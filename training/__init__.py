"""Models, the training loop and its Ray Train driver."""
