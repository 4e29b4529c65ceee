"""Run a PyTorch step function over paths and dates, as a fused kernel or a plain loop. Independent of finance."""
