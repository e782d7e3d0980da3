"""Calling a handler, and what it can see and do meanwhile."""
