"""Puts a chat in the form that its template takes, so that each turn extends the one before."""
