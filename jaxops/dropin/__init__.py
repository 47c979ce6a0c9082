"""Runs unmodified JAX code on our kernels: `accelerate`, `enable` and `freeze`."""
