"""What the families that make pictures and video share. Only a worker imports diffusers at start-up."""
