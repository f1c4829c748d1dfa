"""Other implementations of the `malecns` model, which the simulator is measured against."""
