from graftwork.testing.grammar import GrammarContract


class TestLLGuidance(GrammarContract):
    provider = "llguidance"


class TestXGrammar(GrammarContract):
    provider = "xgrammar"


class TestOutlines(GrammarContract):
    provider = "outlines"
