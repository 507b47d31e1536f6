"""Latent attention (MLA) and its indexer, as engine/kernels/latent.py describes them.

Prompts and decoding run the same compiled kernels, so a token gets the same bits in any batch.
"""
