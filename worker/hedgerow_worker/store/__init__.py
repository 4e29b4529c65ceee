"""Resident models, their versions and jobs, and the state directory."""
