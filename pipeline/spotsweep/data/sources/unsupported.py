"""Formats that spotsweep does not read, and what to do about each."""

from collections import Counter
from pathlib import Path

from spotsweep.data.listing import tidy
from spotsweep.data.sources.files import SourceFiles, suffix_of
from spotsweep.errors import BadInput

TO_IMAGES = "Save the images as PNG or JPEG files, in a folder for each class"
TO_CSV = "Save the labels as a CSV file with the columns path and label"

# The name of each format, its suffixes, and the remedy.
IMAGE_FORMATS = [
    ("DICOM", ".dcm .dicom .ima", "Convert them to 16-bit PNG, for example with pydicom or dcmj2pnm"),
    ("NIfTI", ".nii .nii.gz", "Save the slices that you need as PNG, for example with nibabel"),
    ("medical volumes", ".mha .mhd .nrrd", "Save the slices that you need as PNG, for example with SimpleITK"),
    ("whole-slide images", ".svs .ndpi .mrxs .scn .vms .bif", "Cut them into PNG tiles, for example with OpenSlide"),
    ("microscope images", ".czi .nd2 .lif .lsm", "Convert them to PNG or TIFF, for example with Bio-Formats"),
    ("camera RAW", ".raw .dng .cr2 .cr3 .nef .arw .orf .raf .rw2", "Convert them to JPEG, for example with rawpy"),
    ("HDF5", ".h5 .hdf5 .hdf .nc", "Save the arrays with numpy.savez, as images and labels"),
    ("TFRecord", ".tfrecord .tfrecords .tfrec", TO_IMAGES),
    ("record databases", ".mdb .lmdb .rec .beton", TO_IMAGES),
    ("Arrow", ".arrow .feather", "Save the data set as Parquet, for example with Dataset.to_parquet"),
    ("pickles", ".pkl .pickle .p .pt .pth", "Save the arrays with numpy.savez, as images and labels"),
    ("MATLAB", ".mat", "Save the arrays with numpy.savez, as images and labels"),
    ("FITS", ".fits .fit", "Convert them to 16-bit PNG, for example with astropy"),
    ("rare image formats", ".jp2 .j2k .jxl .exr .psd .svg .pdf", "Convert them to PNG"),
    ("video", ".mp4 .avi .mov .mkv .webm", "Save the frames as JPEG, for example with ffmpeg"),
    ("archives", ".7z .rar .zip .tar .tgz .tar.gz .npz", "Unpack them, or name one zip, tar or npz as data.source"),
]
LABEL_FORMATS = [
    ("spreadsheets other than .xlsx", ".xls .xlsb .ods .numbers", "Save the labels as .xlsx or as CSV UTF-8"),
    ("MATLAB", ".mat", f"{TO_CSV}, or images and labels together with numpy.savez"),
    ("JSON other than JSON Lines", ".json", TO_CSV),
    ("XML", ".xml", TO_CSV),
]


def nothing_to_read(files: SourceFiles, source: str) -> BadInput:
    is_one_file = len(files.paths) == 1
    if found := _describe(files, LABEL_FORMATS + IMAGE_FORMATS if is_one_file else IMAGE_FORMATS):
        return BadInput(f"data.source: {found}")
    return BadInput(
        f"data.source: found no labelled images in {source}. Give a folder with a folder for each class, "
        "a labels CSV beside the images, an archive of either, or .npz, IDX or Parquet files."
    )


def unread_images(files: SourceFiles) -> bool:
    """Whether the source has more files that are not images than images, and some are in a format that is not read."""
    return len(files.others) > len(files.images) and bool(_describe(files, IMAGE_FORMATS))


def unread_label_files(files: SourceFiles) -> str | None:
    """Describes the files that may hold labels in a format that is not read, if there are any."""
    return _describe(files, LABEL_FORMATS)


def _describe(files: SourceFiles, formats: list[tuple[str, str, str]]) -> str | None:
    """Describes the commonest of these formats among the files."""
    suffixes = {name: _suffix(name, files.paths[name]) for name in files.others}
    for suffix, count in Counter(suffixes.values()).most_common():
        for kind, known, remedy in formats:
            if suffix in known.split():
                example = tidy(next(name for name in suffixes if suffixes[name] == suffix))
                found = example if count == 1 else f"{count:,} {suffix} files, such as {example}"
                return f"found {found}, and spotsweep does not read {kind}. {remedy}."
    return None


def _suffix(name: str, path: Path) -> str:
    suffix = suffix_of(name)
    if suffix == ".gz":
        return suffix_of(name[: -len(suffix)]) + suffix
    if suffix.startswith(".tfrecord-"):
        return ".tfrecord"
    is_bare = not suffix or suffix[1:].isdecimal()  # Scanners name DICOM files IM0001, or by a dotted number.
    return ".dcm" if is_bare and _is_dicom(path) else suffix


def _is_dicom(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
