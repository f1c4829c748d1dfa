"""The parent's side of the workers: it starts them, sends them requests and records their outputs."""
