"""What a simulation measures, and how that is shown."""
