"""The decode role: reserves room, pulls a prompt's pages and generates the answer."""
