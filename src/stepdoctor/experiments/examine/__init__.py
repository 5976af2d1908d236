"""`stepdoctor examine`: records a script's steps, and repeats them with one thing changed."""
