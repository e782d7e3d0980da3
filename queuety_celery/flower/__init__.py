"""The Workflows tab in Flower. Only `shim` is imported outside a running Flower."""
