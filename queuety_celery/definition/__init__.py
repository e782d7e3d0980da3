"""What a workflow is: frozen descriptions, their options, and the registry of handlers. No I/O."""
