"""Products with whole Jacobians and curvature matrices, by plain autograd and without `extend`.

They take one tensor for each parameter and return a tuple, with zeros for unused parameters. The
graph stays usable.
"""
