from tests.support import adapters


class TestTorch(adapters.PeftContract):
    provider = "torch"


class TestTorchInBfloat16(TestTorch):
    dtype = "bfloat16"
    token_counts = (1, 200)
