"""Products with weights that stay quantised in the GPU's memory."""
