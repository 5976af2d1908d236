"""Records the torch calls of training steps, and makes them again on copies of the weights."""
