"""Making inputs that the source accepts. Of the verifier, it imports only runners and tolerances."""
