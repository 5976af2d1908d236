"""`stepdoctor fix`: tries edits in a sandbox, and keeps those that a rerun confirms."""
