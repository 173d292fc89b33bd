"""One folder per model family. `registry` lists them, and `base` is what each provides."""
