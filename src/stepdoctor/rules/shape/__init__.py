"""Wrong shapes and dtypes, and samples that mix."""
