from graftwork.testing import DraftPolicyContract


class TestAdaptive(DraftPolicyContract):
    provider = "adaptive"


class TestFixed(DraftPolicyContract):
    provider = "fixed"
