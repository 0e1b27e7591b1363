"""Running a trained model on many texts: writing after them, and scoring them."""
