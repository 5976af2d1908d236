"""NaN, infinity, overflow and lost precision."""
