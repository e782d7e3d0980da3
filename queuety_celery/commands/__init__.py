"""What callers do: dispatch, signal, steer, fork and purge."""
