"""Tries every causal language model of transformers on the transformers back end."""
