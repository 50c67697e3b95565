"""What tests share. Only `device` needs an OpenCL driver to be imported."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.checks", f"{__name__}.contexts")
