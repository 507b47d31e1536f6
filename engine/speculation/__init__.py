"""Speculative decoding: guesses at the next tokens, which a step checks along with its own."""
