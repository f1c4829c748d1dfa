"""A calibration, its saved folder, its exports to ROS and its report."""
