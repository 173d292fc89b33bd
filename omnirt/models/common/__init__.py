"""Code that several model families share: multimodal preprocessing, log-mel features, vision, token2wav, diffusion."""
