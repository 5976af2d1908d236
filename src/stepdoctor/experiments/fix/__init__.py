"""`stepdoctor fix`: tries the findings' edits in a sandbox, and keeps those that a rerun confirms."""
