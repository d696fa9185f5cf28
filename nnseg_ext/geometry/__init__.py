"""Arrays with their place in space: grids, frames, resampling, tilt and connected components."""
