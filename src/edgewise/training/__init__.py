"""What every kind of model shares: the training loop, losses and metrics, and the model folder."""
