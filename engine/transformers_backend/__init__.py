"""Runs transformers' own code for a model, on the engine's kernels and paged attention.

The model gets a step as a batch of sequences of one token each. So tokens can meet only in our
attention, and any other way of mixing them fails the check against plain transformers.
"""
