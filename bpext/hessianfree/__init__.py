"""Products with whole Jacobians and curvature matrices, without `extend`.

They take one tensor for each parameter and return a tuple, with zeros for unused parameters. They
walk the graph as HMP and GGNMP do, and so work wherever those do. The graph stays usable.
"""
