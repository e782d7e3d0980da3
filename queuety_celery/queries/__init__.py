"""What callers read. Nothing here writes."""
