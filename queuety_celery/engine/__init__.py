"""What happens next. Everything here runs inside a transaction, and none of it calls user code."""
