"""The edits that the rules about the graph attach to their fixes."""
