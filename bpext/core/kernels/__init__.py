"""Arithmetic on tensors, and the cost model that chooses among algorithms."""
