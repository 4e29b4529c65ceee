"""Fit dynamics to option quotes or to a price history."""
