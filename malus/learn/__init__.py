"""Training, evaluation and augmentation."""
