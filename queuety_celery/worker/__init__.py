"""Running one job: claim it, call its handler, renew its lease, commit. And the reconciler."""
