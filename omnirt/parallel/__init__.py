"""How a model's weights and work are split over ranks."""
