"""Edits that several rules on data share."""
