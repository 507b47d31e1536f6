"""Model families, written against the kernel interface."""
