"""Products with whole Jacobians and curvature matrices, without `extend`.

They take one tensor for each parameter and return a tuple, with zeros for unused parameters. They
work wherever HMP and GGNMP do, and hooks fire as in `autograd.grad`. The graph stays usable.
"""
