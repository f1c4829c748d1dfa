"""A whole-CNS spiking simulator whose spikes are the same on every device."""

__all__: list[str] = []
