"""Learned exercise rules, and the lower and upper price bounds that they give."""
