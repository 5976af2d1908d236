"""A report as terminal text, JSON, HTML or SARIF."""
