"""The voices that a caller can name, bring or store."""
