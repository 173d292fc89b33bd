"""Normalization from Unicode CLDR data, for languages without rules of their own. Start with `normalizer`."""
