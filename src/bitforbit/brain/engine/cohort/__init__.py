"""Many small conditions at once, each on its own set of cells. rounds.py has the design."""
