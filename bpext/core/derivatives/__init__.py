"""The maths: derivative objects for layers, and rules for autograd's own operations."""
