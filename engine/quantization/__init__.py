"""Quantised checkpoints: their configs, and their tensors in the form that kernels take."""
