"""From an audio file to the log-mel frames that a model takes as input."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from jaxtyping import Float

from jaxformer.core.errors import UserError, from_extra
from jaxformer.data import media
from jaxformer.data.files import File
from jaxformer.data.modalities import FRAMES_A_SECOND, SAMPLE_RATE, AudioConfig

MAX_SECONDS = 4 * 3600
MAX_SAMPLES = 2**29  # Over all channels.
MAX_RATE = 768_000
ROUNDING = 0.5  # Seconds.
HOP, WINDOW = SAMPLE_RATE // FRAMES_A_SECOND, SAMPLE_RATE // 40
SILENT = 1e-4  # A peak of 80 dB under full scale, which the dither of a 16-bit file stays below.
_FLOOR = 1e-10

Wave = Float[np.ndarray, "samples"]


def read_audio(file: File, offset: float = 0.0, duration: float = math.inf) -> Wave:
    """The mean of the channels, at the model's rate.

    Manifests round their durations. So where the offset is NaN, for unknown, one that nearly reaches the end does.
    """
    soundfile = from_extra("soundfile", "audio")
    try:
        with soundfile.SoundFile(media.opened(file)) as clip:
            rate, frames = clip.samplerate, clip.frames
            if frames > MAX_SECONDS * rate or frames * clip.channels > MAX_SAMPLES or rate > MAX_RATE:
                raise UserError(
                    f"{file.path} has {frames / rate:,.0f} s of {clip.channels} x {rate:,} Hz, past the limit of"
                    f" {MAX_SECONDS:,} s, {MAX_SAMPLES:,} samples or {MAX_RATE:,} Hz. Cut it into parts."
                )
            # A recorder that cannot seek declares a huge size. Any other that is not met marks a broken copy.
            if (declared := re.search(r"(?:data|SSND) : (\d+) \(should be", clip.extra_info)) and int(
                declared[1]
            ) < 2**31 - 2**16:
                raise UserError(f"{file.path} is damaged: it ends before its header says. Replace or remove it.")
            if math.isnan(offset):
                offset, duration = 0.0, math.inf if abs(frames / rate - duration) <= ROUNDING else duration
            if offset < 0 or duration <= 0 or offset * rate >= frames:
                raise UserError(f"{file.path} has {frames / rate:g} s, and no sound from {offset:g} s on.")
            if frames / rate + ROUNDING < offset + duration < math.inf:
                raise UserError(
                    f"{file.path} has {frames / rate:g} s, and its record ends at {offset + duration:g} s. If that"
                    " duration means something else, leave it out with --config.data.fields.duration=-."
                )
            clip.seek(round(offset * rate))
            wave = clip.read(round(min(duration * rate, frames)), "float32", always_2d=True).mean(1)
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise UserError(f"{file.path} is damaged, or is no WAV, FLAC, MP3 or Ogg file ({cause}).") from None
    if not len(wave) or not np.isfinite(wave).all():
        raise UserError(f"{file.path} is damaged: its samples are missing or no numbers. Replace or remove it.")
    if rate == SAMPLE_RATE:
        return wave
    from scipy.signal import resample_poly  # It takes half a second to import.

    return resample_poly(wave, SAMPLE_RATE, rate).astype(np.float32)


def windows(wave: Wave, seconds: int) -> Iterator[tuple[int, int]]:
    """Spans of at most `seconds`, each cut at the quietest fifth of a second in its last third."""
    start, most, pause = 0, seconds * SAMPLE_RATE, SAMPLE_RATE // 5
    while len(wave) - start > most:
        first = start + 2 * most // 3
        energy = np.cumsum(np.square(wave[first : start + most], dtype=np.float64))
        yield start, (start := first + int((energy[pause:] - energy[:-pause]).argmin()) + pause // 2)
    yield start, len(wave)


def log_mel(wave: Wave, settings: AudioConfig) -> Float[np.ndarray, "frames bins"]:
    """Whisper's log-mel spectrogram of the wave, padded with silence to the window's end. The padding skips the FFT."""
    from scipy import fft

    frames = settings.seconds * FRAMES_A_SECOND
    heard = np.pad(np.pad(wave, (0, min(frames * HOP - len(wave), 2 * WINDOW))), WINDOW // 2, "reflect")
    pieces = np.lib.stride_tricks.sliding_window_view(heard, WINDOW)[::HOP][:frames]
    power = abs(fft.rfft(pieces * np.hanning(WINDOW + 1)[:-1])) ** 2
    # einsum and not @, whose threads would go on spinning beside the model's.
    levels = np.log10(np.einsum("tf,bf->tb", power, _mel_filters(settings.mel_bins)).clip(_FLOOR))
    levels = np.pad(levels, ((0, frames - len(levels)), (0, 0)), constant_values=math.log10(_FLOOR))
    return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)


@lru_cache(4)
def _mel_filters(bins: int) -> Float[np.ndarray, "bins frequencies"]:
    """Triangles of equal area on Slaney's scale, which is linear up to 15 mels at 1 kHz and logarithmic above."""
    growth = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(SAMPLE_RATE / 2 / 1000) / growth, bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(growth * (mels - 15)))[:, None]
    low, peak, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE)
    return np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0) * 2 / (high - low)
