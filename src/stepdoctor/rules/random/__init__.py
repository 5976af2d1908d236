"""Results that depend on chance, and streams of random numbers that have shifted."""
