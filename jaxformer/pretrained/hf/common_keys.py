"""What transformers, trl, sentence-transformers and unsloth write for any type of model, and what each key means.

A key that is neither here nor in its model type's class is refused, since it may change what the model computes.
"""

from typing import Any

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")

# generation_config.json. Older models have these keys in config.json.

# These say who saved the file, and so do not go into an export.
OF_THE_FILE = ("transformers_version", "_commit_hash", "_from_model_config")
# `decoding.read_decoding` and the model types read these.
DECODING = (
    *("num_beams", "length_penalty", "early_stopping", "no_repeat_ngram_size", "repetition_penalty", "max_length"),
    *("min_length", "max_new_tokens", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)
# These change no token of a greedy or a beam search: they are for sampling, for speed, or for what is returned.
NOT_DECODING = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "remove_invalid_values"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens"),
    *("max_matching_ngram_size", "speculation_type", "use_mtp", "num_return_sequences", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
)
# These have no counterpart under `decode`. Each is given with the value at which it does nothing.
FIXED_DECODING: dict[str, Any] = {
    **{"num_beam_groups": 1, "diversity_penalty": 0, "penalty_alpha": 0, "guidance_scale": 1},
    **{"encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1},
    **{"renormalize_logits": False, "token_healing": False},
    **{key: [] for key in ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings")},
    **dict.fromkeys(("exponential_decay_length_penalty", "sequence_bias", "watermarking_config", "max_time")),
    **dict.fromkeys(("dola_layers", "constraints", "force_words_ids", "assistant_ensemble_weight")),
}
GENERATION_KEYS = (*TOKEN_IDS, *DECODING, *NOT_DECODING, *FIXED_DECODING)

# config.json.

# The importer reads these for every model type.
READ = (
    *("model_type", "architectures", "id2label", "label2id", "num_labels", "_num_labels", "problem_type"),
    *("dtype", "torch_dtype", "initializer_range"),
)
# These change no logit, but other libraries act on them. So an export has them too, until the model is trained.
PASSED_ON = ("task_specific_params", "prefix", "sentence_transformers", "sbert_ce_default_activation_function")
HARMLESS = (
    # Where the model came from.
    *("_name_or_path", "name_or_path", "name", "model_name", "language", "finetuning_task", *OF_THE_FILE),
    *("unsloth_version", "unsloth_fixed", "unsloth_optimized", "transformers.js_config"),
    # The tokenizer's files say these too.
    *("tokenizer_class", "eos_token_ids", "sep_token_id", "cls_token_id", "mask_token_id"),
    # Other ways to compute the same.
    *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset", "_flash_attn_2_enabled"),
    *("experts_implementation", "_experts_implementation", "chunk_size_feed_forward", "pretraining_tp"),
    *("use_bfloat16", "torchscript", "gradient_checkpointing", "output_past", "return_dict"),
    # Of training alone.
    *("classifier_dropout", "loss_type", "tf_legacy_loss", "keys_to_ignore_at_inference"),
)
# These are supported at one value only, unless the model type reads them.
FIXED_KEYS: dict[str, Any] = {
    "add_cross_attention": False,
    "cross_attention_hidden_size": None,
    "decoder_start_token_id": None,
    "is_causal": True,  # Of a config within a config. `attention_direction` reads the model's own.
    "is_decoder": False,
    "is_encoder_decoder": False,
    "per_layer_config": None,
    "pruned_heads": {},
    "quantization_config": None,
    "tie_encoder_decoder": False,
}
COMMON_KEYS = frozenset((*READ, *PASSED_ON, *HARMLESS, *GENERATION_KEYS)) - FIXED_KEYS.keys()

# For the refused keys that people meet, what to do.
REMEDIES = {
    "quantization_config": "Load the model that it was quantized from. model.quantization quantizes that one here.",
    "problem_type": (
        "A head that predicts several numbers has no counterpart. To train another head on its body, delete the key"
        " from a copy of the model."
    ),
}
