"""Looks for the installed vendor package of the Ascend 950, in the places where torch_npu does."""

import os
from pathlib import Path

_VENDOR = "basalt_npu"
_LIBRARY = Path("op_api", "lib", "libcust_opapi.so")


def missing_reason() -> str | None:
    """Say why this user cannot load the vendor package, or return None if they can."""
    listed = [
        Path(entry) for entry in os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":") if entry
    ]
    folders = [folder for folder in listed if folder.name == _VENDOR]
    if default_root := os.environ.get("ASCEND_OPP_PATH"):
        folders.append(Path(default_root, "vendors", _VENDOR))

    forbidden = []
    for folder in folders:
        try:
            (folder / _LIBRARY).open("rb").close()
        except PermissionError:
            forbidden.append(folder)
        except OSError:
            continue
        else:
            return None

    need = f"the Ascend 950 needs the vendor package {_VENDOR}"
    if forbidden:
        return (
            f"{need}, and this user has no permission to read {forbidden[0]}. A package that root "
            "or another user installs needs the installer's option --install-for-all"
        )
    # The installer takes ASCEND_CUSTOM_OPP_PATH as its root, but CANN takes it as the package.
    for root in listed:
        if os.path.exists(root / "vendors" / _VENDOR / _LIBRARY):
            return f"{need}; add {root / 'vendors' / _VENDOR} itself to ASCEND_CUSTOM_OPP_PATH"
    return (
        f"{need}, which is in neither ASCEND_CUSTOM_OPP_PATH nor ASCEND_OPP_PATH; "
        "`./build.sh package` builds it"
    )
