"""Steps, their keys, and the machinery that runs them. Knows nothing of models."""
