"""The ensemble Kalman filter, for states too large to have a covariance matrix."""
