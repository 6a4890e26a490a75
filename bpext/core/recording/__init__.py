"""The forward pass: which module made which nodes, and from which arguments."""
