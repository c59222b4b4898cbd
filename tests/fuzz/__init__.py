"""Checks that each decoder either refuses any bytes cleanly or makes a valid, serializable request of them."""
