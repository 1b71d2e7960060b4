"""From a URI and options to the backends that serve them."""
