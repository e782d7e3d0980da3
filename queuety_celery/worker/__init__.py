"""Running jobs: claim them, call their handlers, renew their leases, and commit. Start at `executor`."""
