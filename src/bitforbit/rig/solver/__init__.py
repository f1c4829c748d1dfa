"""Gauss-Newton from several starts, and the covariance of its answer."""
