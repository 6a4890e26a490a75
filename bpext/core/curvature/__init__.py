"""Where curvature enters a graph: at the extended losses, and at the activations."""
