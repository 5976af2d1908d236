"""Rules that compare the data of an evaluation with those of training."""
