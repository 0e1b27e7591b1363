"""The kinds of attention that `model.attention` chooses from."""
