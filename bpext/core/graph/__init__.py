"""Autograd's graph as a structure that outlives a step, and running one of its nodes."""
