"""Find where the samples lie in every tensor of a graph, without guessing from shapes."""
