"""A market and the simulation of its paths."""
