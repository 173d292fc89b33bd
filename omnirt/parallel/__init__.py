"""Running one model on several ranks. Start with `group` (the collectives) and `mesh` (a diffusion stage's groups)."""
