"""`stepdoctor compare`: finds where two runs first differ, and why."""
