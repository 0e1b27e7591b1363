"""BPE and Unigram vocabularies, learnt by SentencePiece."""

import io
from typing import Any

import numpy as np
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers

from jaxformer.core.errors import UserError
from jaxformer.core.registry import register
from jaxformer.tokenization.config import TokenizerConfig, TokenizerKind, TrainingText
from jaxformer.tokenization.tokenizer import PROBE, Ids, Tokenizer

DEFAULT_VOCAB_SIZE = 4096
SENTENCE_CHARACTERS = 1000
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's own sign for a space.


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size, self.unknown = processor.vocab_size(), processor.unk_id()
        self.eos = processor.eos_id() if processor.eos_id() >= 0 else None
        self.bos = processor.bos_id() if processor.bos_id() >= 0 else self.eos
        self.specials.clear()
        self.specials.update({processor.id_to_piece(i): i for i in range(self.vocab_size) if processor.is_control(i)})
        self.lossless = self.decode(self.encode(PROBE)) == PROBE

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._processor.encode(text), np.int32)

    def decode(self, ids: Ids) -> str:
        return self._processor.decode([int(token) for token in ids if token < self._processor.vocab_size()])

    def offsets(self, text: str) -> np.ndarray:
        spans = np.array(self._processor.encode(text, return_type="offset_mapping")["offsets"], np.int64).reshape(-1, 2)
        spans[:, 1] = np.maximum(spans[:, 1], spans[:, 0] + 1)  # It gives a character to its last byte alone.
        return spans

    def lost_bytes(self, text: str) -> int:
        return 3 * text.count(SPACE)

    def portable(self) -> tokenizers.Tokenizer:
        from sentencepiece import sentencepiece_model_pb2

        proto = sentencepiece_model_pb2.ModelProto.FromString(self._model)  # type: ignore[attr-defined]
        trained, normal = proto.trainer_spec, proto.normalizer_spec
        if trained.model_type == trained.BPE:
            ids = {piece.piece: id_ for id_, piece in enumerate(proto.pieces)}
            # SentencePiece joins whichever neighbours make the best-scored piece.
            best_first = sorted((p for p in proto.pieces if p.type == p.NORMAL), key=lambda p: -p.score)
            cuts = ((p.piece[:cut], p.piece[cut:]) for p in best_first for cut in range(1, len(p.piece)))
            merges = [pair for pair in cuts if pair[0] in ids and pair[1] in ids]
            unknown = proto.pieces[self.unknown].piece
            model: Any = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trained.byte_fallback)
        else:
            model = models.Unigram([(p.piece, p.score) for p in proto.pieces], self.unknown, trained.byte_fallback)
        steps: list[Any] = [normalizers.Precompiled(normal.precompiled_charsmap)] if normal.precompiled_charsmap else []
        if normal.remove_extra_whitespaces:
            steps += [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(" {2,}"), " ")]
        back = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if normal.add_dummy_prefix:
            steps.append(normalizers.Prepend(" "))
            back.append(decoders.Strip(" ", 1, 0))
        steps.append(normalizers.Replace(" ", SPACE))
        inner = tokenizers.Tokenizer(model)
        inner.normalizer = normalizers.Sequence(steps)
        inner.decoder = decoders.Sequence(back)
        return inner


@register("tokenizer", "bpe")
class Bpe(TokenizerKind):
    """SentencePiece's byte-pair encoding, with 4,096 pieces unless tokenizer.vocab_size says otherwise."""

    model_type = "bpe"

    def train(self, config: TokenizerConfig, text: TrainingText) -> bytes:
        size = config.vocab_size or DEFAULT_VOCAB_SIZE
        sentences = [
            piece[start : start + SENTENCE_CHARACTERS]
            for piece in text(config.sample_bytes)
            for start in range(0, len(piece), SENTENCE_CHARACTERS)
        ]
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model,
                model_type=self.model_type,
                vocab_size=size,
                # Text must come back unchanged, or bits per byte could not be compared between tokenizers.
                byte_fallback=True,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                add_dummy_prefix=False,
                allow_whitespace_only_pieces=True,
                bos_id=-1,
                eos_id=1,
                num_threads=4,  # Fixed, because the order of its sums decides ties.
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            cause = str(error).rpartition("] ")[2].partition(" Increase ")[0]
            raise UserError(f"tokenizer.vocab_size={size} does not suit this training text: {cause}") from None
        return model.getvalue()

    def load(self, model: bytes) -> Tokenizer:
        return SentencePieceTokenizer(model)


@register("tokenizer", "unigram")
class Unigram(Bpe):
    """SentencePiece's unigram model, with 4,096 pieces unless tokenizer.vocab_size says otherwise."""

    model_type = "unigram"
