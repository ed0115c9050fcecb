"""Feature maps, and the routes that compute their sums over rows."""
