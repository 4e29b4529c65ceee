"""Lower a traced recurrence to Triton, with one block of paths per program instance."""
