"""Single layers of models that are too large to run whole, beside the machine's limits."""
