"""What CosyVoice3 and MiniCPM-o share: the analysis of a voice, and parts of the flow and of HiFT."""
