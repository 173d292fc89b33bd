"""Piper voices: text to speech, a clause or sentence at a time."""
