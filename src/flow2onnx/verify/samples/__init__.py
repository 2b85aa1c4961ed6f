"""Making inputs that the source accepts."""
