"""Running a trained model on many texts: generation and scoring."""
