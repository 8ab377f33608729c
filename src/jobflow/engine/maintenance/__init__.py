"""The services that keep things in order: leases, mounts, filing and pruning."""
