import pytest

# Slow on a CPU. The quick run meets the same features in the architectures that have them.
WIDE_ATTENTION = ("4x2x256-softcap", "16x1x576-latent512")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "contract" and any(s in item.name for s in WIDE_ATTENTION):
            item.add_marker(pytest.mark.full)
