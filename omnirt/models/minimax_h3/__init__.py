"""MiniMax-H3: video with sound, from text, first and last frames, or references."""
