"""Speech to text, a chat model and text to speech, composed into one pipeline."""
