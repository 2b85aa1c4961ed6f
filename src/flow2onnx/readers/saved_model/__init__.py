"""SavedModels: a GraphDef with signatures, and a checkpoint of its variables."""
