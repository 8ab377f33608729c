"""The seams that backends implement, and every type that they name."""
