"""Multi-head latent attention (MLA), and its sparse form with an indexer."""
