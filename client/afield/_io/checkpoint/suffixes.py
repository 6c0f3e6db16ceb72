"""Refuses to save under a file name whose suffix belongs to another format, such as `.npy`."""

_FORMATS = {
    "NumPy's format": "npy npz",
    "PyTorch's format": "pt pth pt2 ptl",
    "a pickle": "pkl pickle pck joblib dill",
    "HDF5 or netCDF": "h5 hdf hdf5 he5 nc nc4",
    "another program's model": "keras pb tflite onnx gguf ggml mlmodel msgpack skops",
    "another program's arrays": "mat zarr fits nii mtx rds rdata jld2",
    "a table": "parquet arrow feather orc avro xls xlsx sqlite",
    "text": "txt csv tsv json jsonl yaml yml toml xml html md",
    "an archive or a compressed file": "zip tar tgz gz bz2 xz lzma lz4 zst 7z",
    "an image or a sound": "png jpg jpeg gif bmp tif tiff webp svg pdf wav flac mp3 mp4",
}
_BY_SUFFIX = {suffix: what for what, suffixes in _FORMATS.items() for suffix in suffixes.split()}


def refuse_other_format(name: str) -> None:
    stem, dot, suffix = name.rpartition(".")
    if dot and (promised := _BY_SUFFIX.get(suffix.lower())):
        raise ValueError(
            f"af.save writes safetensors, and the name {name!r} promises {promised}. Name the file "
            f"{stem + '.safetensors'!r}, or give x.numpy() to a writer of that format, such as "
            "numpy.save."
        )
