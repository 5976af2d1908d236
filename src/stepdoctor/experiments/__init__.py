"""`examine`, `compare` and `fix`, and the sandbox in which they run scripts."""
