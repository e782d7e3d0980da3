"""The periodic work: the reconciler, and retention."""
