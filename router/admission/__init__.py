"""Which requests a router takes on, and which it refuses. Nothing here does I/O."""
