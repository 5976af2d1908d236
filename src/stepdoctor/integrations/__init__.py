"""stepdoctor inside other programs: IPython and pytest."""
