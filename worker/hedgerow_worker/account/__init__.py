"""The self-financing account, its trading rules, scenario batches and risk measures."""
