"""Whisper: speech to text, of any length."""
