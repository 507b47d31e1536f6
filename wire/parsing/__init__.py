"""Reads what people type in flags and files, for the command and for the router."""
