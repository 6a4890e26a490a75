"""Tools that run a user's model to tell how it is served, and whether the results are right."""
