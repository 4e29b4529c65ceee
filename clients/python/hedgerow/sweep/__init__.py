"""Run many studies, on this machine or on a Ray cluster, and compare them in one report."""
