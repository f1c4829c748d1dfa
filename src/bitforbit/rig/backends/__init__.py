"""Point-to-plane matching and the normal equations, on each device."""
