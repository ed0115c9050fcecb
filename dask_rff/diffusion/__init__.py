"""The Nyström diffusion map and its classifier."""
