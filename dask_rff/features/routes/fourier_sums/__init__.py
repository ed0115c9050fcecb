"""The Fourier-sum route, for Fourier features of up to three inputs."""
