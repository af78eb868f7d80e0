"""What the server knows of a device, and the physics that twins and fleets share."""
