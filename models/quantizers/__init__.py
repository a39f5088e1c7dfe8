"""What a VQ-VAE has between its encoder and its decoder."""
