"""A run's spikes and tables, its saved folder and its report."""
