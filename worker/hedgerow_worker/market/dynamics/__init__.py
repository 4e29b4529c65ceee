"""The models of one underlying."""
