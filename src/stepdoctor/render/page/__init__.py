"""The web page's templates, and the layout of its parts."""
