"""Quantised weights: whether they equal what their own libraries compute, and their speed."""
