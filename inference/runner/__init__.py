"""The forward pass, its cache and its kernels."""
