"""The statements, in a module for each table."""
