"""Small helpers under the names that BackPACK gives them."""
