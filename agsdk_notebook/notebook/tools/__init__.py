"""The tools with which a model reads, runs and edits the notebook."""
