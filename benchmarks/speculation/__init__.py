"""What speculation gains on a rewritten file, and what it costs on novel text."""
