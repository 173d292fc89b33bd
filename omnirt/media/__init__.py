"""Audio, images and video on their way in and out: fetch, decode, resample, encode."""
