"""The table of changes. Each function gives the hypotheses of one kind that apply to a run."""
