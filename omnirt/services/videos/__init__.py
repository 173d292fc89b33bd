"""Video jobs: their queue, their references, and their records and results on disk."""
