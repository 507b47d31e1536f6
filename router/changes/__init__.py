"""Finds where a prompt departs from the previous one of its conversation."""
