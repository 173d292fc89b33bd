"""The transformer decoder that text stages and talkers share. Start with `decoder`."""
