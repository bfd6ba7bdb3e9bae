"""Whether a file that no format reads may hold arrays.

If it may, skipping it is a failure: a scan must not vouch for weights that it did not see. The
configs, tokenizers and pictures that lie beside a model must not spoil its status, though. So a
file is judged by its name and first bytes, and one that neither explains counts if it is large.
"""

import codecs
import re
from pathlib import PurePath
from typing import NamedTuple

from . import formats
from .stored import Unread

LARGE_BYTES = 16 << 10
LFS_POINTER = b"version https://git-lfs"
LFS_CAUSE = "it is a Git LFS pointer, not the data; fetch that with `git lfs pull`"


class _Kind(NamedTuple):
    """A kind of file that holds arrays, or may, and is not read."""

    cause: str  # follows "it is"
    suffixes: str = ""  # a regular expression for the end of its name, after a dot
    signature: bytes | None = None  # one for its first bytes


def _format(name: str, suffixes: str = "", signature: bytes | None = None) -> _Kind:
    return _Kind(f"{name}, a format that is not read", suffixes, signature)


_COMPRESSED = _Kind(
    "a compressed file; unpack it first",
    "gz|tgz|zst|xz|bz2|lz4",
    rb"\x1f\x8b\x08[\0-\x1f]|\x28\xb5\x2f\xfd|\xfd7zXZ\0|BZh[1-9]1AY&SY|\x04\x22\x4d\x18",
)
_KINDS = (
    _COMPRESSED,
    _Kind(
        "an archive; unpack it first", "tar|7z|rar|nemo", rb".{257}ustar[\0 ]|7z\xbc\xaf\x27\x1c"
    ),
    _Kind(
        "a pickle, and only those that torch.save writes are read",
        "pkl|pickle|joblib|dill|pdparams|pdopt",
        rb"\x80[\4\5]\x95.{4}\0{4}|\x80[\2\3](\}q\0|\]q\0|c[a-z_.]+\n)",
    ),
    _format("a MATLAB file", "mat", rb"MATLAB \d\.\d MAT-file"),
    _format("an exported PyTorch program", "pt2|pte"),
    _format("a NetCDF file", "nc|nc4|cdf", rb"CDF[\1\2\5]"),
    _format("a Parquet file", "parquet", rb"PAR1\x15"),
    _format("an Arrow file", "arrow|feather", rb"ARROW1\0"),
    _format("a TensorFlow file", r"pb|tflite|tfrecords?|data-\d+-of-\d+", rb".{4}TFL3"),
    _format("a GGML model", "ggml", rb"lmgg|fmgg|tjgg"),
    _format("a FITS file", "fits", rb"SIMPLE  = "),
    _format("a compiled model", "ort|mlmodel|engine|pdiparams"),
    _format("a grid of measurements", "grib2?|nii|tiff?|exr|mtx"),
)
# Binary files with these names count whatever their size.
_DATA_NAME = re.compile(r".*[._](dat|data|weights|params|f16|f32|f64)", re.DOTALL)
_TEXT_NAME = re.compile(r".*\.(txt|md|rst|json|jsonl|ya?ml|toml|log|out|err|html)", re.DOTALL)
_HARMLESS_NAME = re.compile(
    r"""(.*[._-])?(tokenizer|spiece|sentencepiece|spm|bpe)\.model(\.v\w+)? | .*\.spm
    | .*\.(png|jpe?g|gif|webp|bmp|ico|pdf|wav|mp3|flac|ogg|mp4|webm|mov|ttf|woff2?)
    | .*\.(pyc|wandb) | events\.out\.tfevents\..* | \.ds_store | thumbs\.db
    | fingerprint\.pb | keras_metadata\.pb
    """,
    re.VERBOSE | re.DOTALL,
)
# A SentencePiece model starts with the record of its first token, such as <unk>.
_SENTENCEPIECE = re.compile(rb"\n.\n.[<\[]\w+[>\]]\x15", re.DOTALL)


def by_signature(start: bytes) -> str | None:
    """Say why a file that starts so is not read, if it is of a known kind."""
    kinds = (k for k in _KINDS if k.signature and re.match(k.signature, start, re.DOTALL))
    return next((f"it is {kind.cause}" for kind in kinds), None)


def by_suffix(name: str) -> str | None:
    """Say why a file of this name is not read, if it is of a known kind."""
    kinds = (k for k in _KINDS if re.search(rf"\.({k.suffixes})\Z", name.lower()))
    return next((f"it is {kind.cause}" for kind in kinds), None)


def is_known_format(name: str, start: bytes) -> bool:
    """Whether a file is in a format of arrays that is not read. A compressed one may be a log."""
    return (by_signature(start) or by_suffix(name)) not in (None, f"it is {_COMPRESSED.cause}")


def suspicion(name: str, start: bytes, size: int) -> str | None:
    """Say why a file in none of the formats may hold arrays, or return None if it is harmless."""
    name = PurePath(name).name.lower()
    if _HARMLESS_NAME.fullmatch(name):
        return by_signature(start)
    if name.endswith(".gz") and _TEXT_NAME.fullmatch(name.removesuffix(".gz")):  # a vocabulary
        return None
    if start.startswith(LFS_POINTER):
        return LFS_CAUSE
    if cause := by_signature(start) or by_suffix(name):
        return cause
    if is_text(start) or _SENTENCEPIECE.match(start):
        return None
    if _TEXT_NAME.fullmatch(name) and b"\0" not in start:  # in some other encoding
        return None
    if size >= LARGE_BYTES or _DATA_NAME.fullmatch(name):
        return f"it is {size:,} bytes of binary data in no known format, and may hold arrays"
    return None


def inner_file(name: str, start: bytes, size: int) -> Unread:
    """Describe a file or a string of bytes inside a checkpoint, where no format is applied."""
    cause = suspicion(name, start, size)
    if formats.by_suffix(PurePath(name)) or formats.by_signature(start) or formats.is_zip(start):
        cause = "it is a file of arrays inside another, and is not read there; scan it on its own"
    return Unread(name, cause or "it is not an array", is_failure=cause is not None)


def is_text(start: bytes) -> bool:
    """Whether bytes that start so are text. The last character may be cut."""
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return not re.search(r"[\0-\x06\x0e-\x1a]", text)
