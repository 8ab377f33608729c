"""jobflow measured beside its peers. docs/performance.md gives the method."""
