"""The back end for runs with graded cells. It steps them and all spiking cells together."""
