"""An example plugin. Each kind has its own module, so using one imports no other."""
