"""Follow the samples through ATen operations, where autograd has no nodes to show the way."""
