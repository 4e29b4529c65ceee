"""Policies, the optimizer, and the training and evaluation loops that run them on the kernels."""
