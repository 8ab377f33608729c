"""A web desk for operators and clerks, to copy into your own project. docs/desk.md describes it."""
