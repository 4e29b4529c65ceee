"""Convert a desk's files and calendar dates to requests, and record a run's inputs in its manifest."""
