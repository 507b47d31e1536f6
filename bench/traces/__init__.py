"""Recorded traffic, which `simulate` and `bench` replay."""
