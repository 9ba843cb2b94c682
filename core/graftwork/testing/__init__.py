"""The suites that every provider must pass. They need pytest.

```python
class TestTiled(AttentionContract):
    provider = "tiled"
```
"""

import pytest

# Without this, a failed assertion inside a suite would not show its values.
pytest.register_assert_rewrite("graftwork.testing")

from graftwork.testing.base import Contract  # noqa: E402

__all__ = ["Contract"]
