"""ViT, CLIP, Whisper and SmolVLM against transformers: tiny ones both ways, and real ones from their raw files."""

import numpy as np
import pytest
import soundfile
from signals import picture, tone
from support import REAL_DATA

import jaxformer
from jaxformer.data import audio, images, media
from jaxformer.tokenization.markup import image_prompt
from jaxformer.tokenization.tokenizer import IMAGE

pytestmark = pytest.mark.slow

VIT, WHISPER, SMOLVLM = "google/vit-base-patch16-224", "openai/whisper-tiny", "HuggingFaceTB/SmolVLM-256M-Instruct"
STACK = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER = STACK | {"hidden_size": 12, "num_hidden_layers": 3, "image_size": 16, "patch_size": 4}
ALL = pytest.param(None, marks=pytest.mark.results, id="all")


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape
    print(f"Largest difference over scale: {abs(ours - theirs).max() / abs(theirs).max():.1e}")
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max(), rtol=0)


def photos(count):
    return sorted(map(str, REAL_DATA.glob("coco-captions/*/*.jpg")))[:count]


@pytest.fixture
def files():
    for index, shape in enumerate([(23, 37), (41, 19), (16, 16)]):
        picture(index, shape).save(f"{index}.png")
    return ["0.png", "1.png", "2.png"]


def test_vit_both_ways_and_at_another_size(peer, files):
    peer("make", "vit", "ViTForImageClassification", TOWER | {"num_labels": 5})
    peer("processor", "vit", "ViTImageProcessorPil", size={"height": 16, "width": 16}, image_mean=[0.4, 0.5, 0.6])
    assert_close(jaxformer.load("vit")(images=files), peer("of_images", "vit", files))
    larger = {"model.vit.image_size": 24}
    jaxformer.export("vit", "out", larger)
    assert_close(jaxformer.load("vit", larger)(images=files), peer("of_images", "out", files))
    peer("processor", "vit", "ViTImageProcessorPil", size={"height": 8, "width": 24})
    assert_close(jaxformer.load("vit")(images=files), peer("of_images", "vit", files, interpolate_pos_encoding=True))


def test_clip_both_ways(peer, files):
    text = STACK | {"vocab_size": 30, "max_position_embeddings": 8, "eos_token_id": 29}
    peer("make", "clip", "CLIPModel", {"text_config": text, "vision_config": TOWER, "projection_dim": 6})
    peer(
        "processor", "clip", "CLIPImageProcessorPil", size={"shortest_edge": 18}, crop_size={"height": 16, "width": 16}
    )
    ids = np.array([[1, 5, 6, 29, 0], [1, 9, 8, 7, 29]])
    model, tokens = jaxformer.load("clip"), {"input_ids": ids, "attention_mask": ids != 0}
    cosines = model(images=files) @ model.run({"inputs": ids, "padding_mask": ids != 0}).T
    assert_close(
        cosines * np.exp(np.asarray(model.params["logit_scale"])), theirs := peer("of_images", "clip", files, tokens)
    )
    jaxformer.export("clip", "out")
    assert_close(peer("of_images", "out", files, tokens), theirs)


def test_another_size_of_whisper_both_ways(peer):
    sizes = {"d_model": 16, "encoder_layers": 3, "decoder_layers": 2, "num_mel_bins": 128, "max_source_positions": 100}
    sizes |= {
        f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in (("attention_heads", 2), ("ffn_dim", 24))
    }
    peer("make", "whisper", "WhisperForConditionalGeneration", sizes)
    peer("processor", "whisper", "WhisperFeatureExtractor", feature_size=128, chunk_length=2)
    soundfile.write("a.wav", tone(seconds=1) + np.random.default_rng(0).normal(0, 0.05, 16000), 16000)
    jaxformer.export("whisper", "out", shorter := {"model.speech.seconds": 1})
    for model, folder in ((jaxformer.load("whisper"), "whisper"), (jaxformer.load("whisper", shorter), "out")):
        frames, ids = (
            audio.log_mel(audio.read_audio(*media.named("a.wav")), model.config.family)[None],
            np.array([[3, 4, 5]]),
        )
        assert_close(frames.swapaxes(1, 2), peer("frames", folder, ["a.wav"]))
        theirs = peer("outputs", folder, {"input_features": frames.swapaxes(1, 2), "decoder_input_ids": ids})
        assert_close(model.run({"inputs": ids, "frames": frames}), theirs)


def test_another_size_of_smolvlm_both_ways_with_tiles(peer, files):
    from huggingface_hub import snapshot_download

    snapshot_download(SMOLVLM, allow_patterns=["tokenizer*.json", "chat_template.json"], local_dir="vlm")
    text = STACK | {"model_type": "llama", "vocab_size": 49280, "num_key_value_heads": 1, "pad_token_id": 2}
    settings = {"text_config": text, "vision_config": TOWER, "scale_factor": 2, "image_token_id": 49190}
    peer("make", "vlm", "Idefics3ForConditionalGeneration", settings)
    peer(
        "processor", "vlm", "Idefics3ImageProcessorPil", size={"longest_edge": 48}, max_image_size={"longest_edge": 16}
    )
    jaxformer.storage.write_json(jaxformer.storage.path("vlm/processor_config.json"), {"image_seq_len": 4})
    jaxformer.export("vlm", "out")
    questions, model = ["What is it?", "Is the <b>sky</b> blue, or grey?", "Why?"], jaxformer.load("vlm")
    ours = jaxformer.generate(model, questions, images=files, max_new_tokens=4)["outputs"]
    for folder in ("vlm", "out"):
        theirs = peer("answers", folder, files, questions, 4)
        assert [output["tokens"] for output in ours] == [tokens for _, _, tokens in theirs]
    assert_first_logits(model, files[1], questions[1], *theirs[1][:2])


def assert_first_logits(model, path, question, their_prompt, their_logits):
    family, [file] = model.config.family, media.named(path)
    grid = images.tile_grid(images.shape_of(file), family)
    ids = image_prompt(model.text, question, grid, family.tile_tokens, family.image_token)
    assert [family.image_token if id_ == IMAGE else id_ for id_ in ids] == their_prompt
    tiles = images.tiles_of(images.read_image(file), family, grid)
    assert_close(model.run({"inputs": np.array([ids]), "pixels": tiles[None]})[0, -1], their_logits)


@pytest.mark.parametrize("count", [2, ALL])
def test_real_vit_gives_the_same_top_five(peer, count, optimised):
    ours, theirs = jaxformer.load(VIT)(images=photos(count)), peer("of_images", VIT, photos(count))
    assert_close(ours, theirs)
    np.testing.assert_array_equal(np.argsort(-ours)[:, :5], np.argsort(-theirs)[:, :5])


@pytest.mark.parametrize("count", [2, ALL])
def test_real_whisper_gives_the_same_transcripts(peer, count, optimised):
    clips, model = sorted(map(str, REAL_DATA.glob("librispeech/**/*.flac")))[:count], jaxformer.load(WHISPER)
    ours = jaxformer.generate(model, audio=clips)["outputs"]
    assert [output["text"] for output in ours] == peer("transcripts", WHISPER, clips)
    assert {output["language"] for output in ours} == {"en"}
    if count is None:
        jaxformer.export(WHISPER, "out")
        assert [output["text"] for output in ours[:2]] == peer("transcripts", "out", clips[:2])
        frames, ids = peer("frames", WHISPER, clips[:1]), np.array([[50258, 50259, 50359, 50363, *ours[0]["tokens"]]])
        theirs = peer("outputs", WHISPER, {"input_features": frames, "decoder_input_ids": ids})
        assert_close(model.run({"inputs": ids, "frames": frames.swapaxes(1, 2)}), theirs)


@pytest.mark.results
@pytest.mark.parametrize(("count", "tiles"), [(4, False), (1, True)])
def test_real_smolvlm_gives_the_same_answers(peer, count, tiles, optimised):
    model, questions = (
        jaxformer.load(SMOLVLM, {"model.vision_language.tiles": tiles}),
        ["What is in the photo?"] * count,
    )
    theirs = peer("answers", SMOLVLM, photos(count), questions, 20, do_image_splitting=tiles)
    ours = jaxformer.generate(model, questions, images=photos(count), max_new_tokens=20)["outputs"]
    print([output["text"] for output in ours])
    assert [output["tokens"] for output in ours] == [tokens for _, _, tokens in theirs]
    if not tiles:
        assert_first_logits(model, photos(1)[0], questions[0], *theirs[0][:2])
