"""Page pools, the radix tree over them, and the transports that move pages."""
