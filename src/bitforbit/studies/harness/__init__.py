"""What all studies share: the timing loop, isolated jobs, the course of a study and its report."""
