"""Errors that cross from any package to the command line."""


class StartupError(Exception):
    """A cause that the operator can mend. Its message is one line, shown with no traceback."""
