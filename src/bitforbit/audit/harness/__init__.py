"""The parent's side of the workers: it starts them, sends them work and keeps their answers."""
