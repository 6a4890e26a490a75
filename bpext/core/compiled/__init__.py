"""Per-sample gradients in a compiled region, from a second program for its backward pass."""
