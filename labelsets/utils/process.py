"""Process-wide settings. Only the CLI and training apply them, so that importing the library changes nothing."""

import ctypes
import platform
import warnings

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def retain_freed_memory() -> None:
    """Stop glibc from returning every large tensor to the kernel, which must zero its pages for the next one."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_MMAP_THRESHOLD, 2**29)


def ignore_image_warnings() -> None:
    """Suppress Pillow's warnings about very large images and corrupt metadata, since those images still decode."""
    warnings.filterwarnings("ignore", message=r"Image size \(\d+ pixels\) exceeds limit", module=r"PIL\.")
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")
