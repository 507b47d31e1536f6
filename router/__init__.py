"""The HTTP API, the tokeniser and the placement of requests on workers."""
