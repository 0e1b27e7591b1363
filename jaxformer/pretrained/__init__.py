"""Opening, converting and exporting any weights: a run's, a Hugging Face model's or an adapter's."""
