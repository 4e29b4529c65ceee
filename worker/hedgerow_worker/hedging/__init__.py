"""Hedge instruments, policy features, batch sampling and baseline strategies."""
