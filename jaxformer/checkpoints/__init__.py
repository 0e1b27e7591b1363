"""Run folders: what a run records, whether it may go on, and its checkpoints."""
