"""The services that keep things in order: leases, filing and pruning."""
