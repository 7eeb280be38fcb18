"""Line-search methods for smooth costs: Newton, truncated Newton and L-BFGS."""
