"""The `kvrelay` command, its settings, and the controller with its Ray actors."""
