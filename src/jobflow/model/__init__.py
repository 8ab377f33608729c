"""What users declare, and the pure rules by which an item changes. It starts no threads."""
