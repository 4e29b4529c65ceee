"""Lower a traced recurrence to SIMD machine code, with one path per vector lane."""
