"""From files to batches: sources -> text shards -> a split -> a tokenizer -> token shards -> rows."""
