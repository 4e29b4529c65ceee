"""Values and Greeks of contracts, and the table that chooses their pricer."""
