"""The HTTP API, the tokeniser and routing. `RoutingPolicy.choose` picks a request's workers."""
