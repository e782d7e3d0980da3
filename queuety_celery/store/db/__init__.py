"""Connections, transactions, and what to do when they fail."""
