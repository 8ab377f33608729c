"""Plain values that every layer uses: errors, checks, times and JSON data."""
