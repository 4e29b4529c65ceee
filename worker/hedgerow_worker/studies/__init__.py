"""Studies: train a policy on a scenario, and compare it with the classical hedges."""
