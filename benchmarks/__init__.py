"""jobflow measured beside its peers. README.md says what each case measures."""
