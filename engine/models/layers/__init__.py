"""The ways in which families put mixers, MLPs and norms together into a layer."""
