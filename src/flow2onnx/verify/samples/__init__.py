"""Making inputs that the source accepts. Of the verifier, it imports only the runners."""
