"""What kvrelay's processes share: messages, page keys, settings and metric names."""
