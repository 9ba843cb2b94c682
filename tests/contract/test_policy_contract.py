from graftwork.testing.scheduling import PolicyContract


class TestFcfs(PolicyContract):
    provider = "fcfs"


class TestLof(PolicyContract):
    provider = "lof"


class TestRandom(PolicyContract):
    provider = "random"


class TestLpm(PolicyContract):
    provider = "lpm"


class TestDfsWeight(PolicyContract):
    provider = "dfs-weight"
