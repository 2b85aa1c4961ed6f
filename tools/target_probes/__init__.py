"""The models of one node that `probe_targets.py` runs in each runtime, and how they are run."""
