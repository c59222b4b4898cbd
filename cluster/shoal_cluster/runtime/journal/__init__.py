"""The journal's engines, the actor that looks after them, and the connection through which other processes use them."""
