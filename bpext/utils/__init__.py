"""Small helpers, some under the names that BackPACK gives them."""
