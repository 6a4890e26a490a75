"""The engine: it records forward calls, finds the samples and walks the autograd graph."""
