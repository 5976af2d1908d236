"""What runs inside a compared process. Nothing here imports torch before the script does."""
