"""Reads and writes audio, images and video.

Input: fetch.py gets the bytes, and decoder.py (start here) sends them to a child process, child.py, which runs
audio.py, image.py, video.py, clip.py and probe.py. The child must not import torch.
Output: encode.py for audio, mp4.py for video. Realtime sessions: raw.py and vad.py.
"""
