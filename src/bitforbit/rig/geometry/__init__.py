"""Point clouds, trajectories, rigid motions and small linear algebra."""
