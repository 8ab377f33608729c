"""What all of an engine's services are given: its `Runtime`, and the owners of the state that they share."""
