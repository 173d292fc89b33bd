"""omnirt serves models that hear, see, answer and speak."""
