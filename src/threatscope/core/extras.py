"""The libraries that `threatscope-runtime` leaves to its extras, and what to say when one of them is missing."""

EXTRA_BY_LIBRARY = {"av": "video", "boto3": "s3", "botocore": "s3", "imagecodecs": "codecs"}


def describe_missing_library(error: ImportError) -> str:
    """Return what is missing and what to install, as a clause that follows a subject and "needs"."""
    # imagecodecs raises an error of its own for a codec that it lacks, and that one has no `name`.
    library = (error.name or type(error).__module__).partition(".")[0]
    if library == "compression":  # Without imagecodecs' Zstandard, tifffile tries the one that Python 3.14 has.
        library = "imagecodecs"
    if library not in EXTRA_BY_LIBRARY:
        return f"a library that cannot be imported ({error})"
    return f"the library {library}; install threatscope-runtime[{EXTRA_BY_LIBRARY[library]}]"
