"""Where TVM-FFI's C headers are."""


def ffi_include_flags() -> list[str]:
    """The compiler flags for a file that includes tvm/ffi/c_api.h."""
    from tvm_ffi import libinfo

    return ["-isystem", libinfo.find_include_path(), "-isystem", libinfo.find_dlpack_include_path()]
