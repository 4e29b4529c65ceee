"""Benchmarks of speed, as ratios to peers in the same run, and of hedge quality. Run them with `make benchmark`."""
