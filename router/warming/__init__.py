"""Prepares a conversation's next prompt on its worker, while its client runs a tool or reads."""
